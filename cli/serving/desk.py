"""The work behind the MCP tools. The judge of the last task stays warm."""

from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, Field

from flopsmith.files import expanded
from flopsmith.formats.registry import TaskSources, read_task, read_text
from flopsmith.judge.client import SandboxedJudge, WrongStart
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.failures import Failure
from flopsmith.report.result import Device
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.store.settings import Settings
from flopsmith.tuner import tune as tuner
from flopsmith.tuner.search import TriedConfig
from flopsmith.tuner.tune import replaces

Say = Callable[[str], None]


class Checked(Verdict):
    device: Device


class Profiled(BaseModel):
    device: Device
    failure: Failure | None = Field(default=None, description="Why there is no profile.")
    report: str | None = Field(default=None, description="The profile in words. Read this first.")
    profile: Profile | None = None


class Tuned(BaseModel):
    device: Device
    summary: str
    changed: bool
    source: str = Field(description="The tuned kernel, or the given one if nothing beat it.")
    verdict: Verdict = Field(description="On `source`.")
    trials: list[TriedConfig] = Field(description="The fastest first. For ranking only.")


class Question(BaseModel):
    task: str
    kernel: str | None
    source: str | None
    example: str | None = None


class Desk:
    """For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._warm: tuple[TaskSources, SandboxedJudge] | None = None

    def check(self, question: Question, say: Say) -> Checked:
        judge, source, failure = self._hear(question, say)
        say("checking and timing the kernel")
        verdict = Verdict.refusal(failure) if failure else judge.check(source)
        return Checked(**dict(verdict), device=Device.of(judge))

    def profile(self, question: Question, say: Say) -> Profiled:
        judge, source, failure = self._hear(question, say)
        say("profiling the kernel")
        found = failure or judge.profile(source, counters=True)
        if isinstance(found, Failure):
            return Profiled(device=Device.of(judge), failure=found)
        return Profiled(device=Device.of(judge), report=found.as_text(), profile=found)

    def tune(self, question: Question, effort: tuner.Effort, say: Say) -> Tuned:
        judge, source, failure = self._hear(question, say)
        say("checking the kernel as it is")
        verdict = Verdict.refusal(failure) if failure else judge.check(source)
        answer = Tuned(
            device=Device.of(judge),
            summary="not tuned: only a kernel that has passed the check can be",
            changed=False,
            source=source,
            verdict=verdict,
            trials=[],
        )
        if verdict.correct:
            tuning = tuner.tune(judge, source, effort, say)
            answer.summary, answer.trials = tuning.summary, tuning.trials
            if tuning.source:
                say("timing the tuned kernel against the given one")
                tuned = judge.check(tuning.source, best=source)
                if tuned.failure:
                    answer.summary = f"the fastest config failed a check: {tuned.failure.message}"
                elif not replaces(tuned, source):
                    answer.summary = "the fastest config's gain did not hold in the full check"
                else:
                    answer.changed, answer.source, answer.verdict = True, tuning.source, tuned
        return answer

    def close(self) -> None:
        warm, self._warm = self._warm, None
        if warm:
            warm[1].close()

    def _hear(self, question: Question, say: Say) -> tuple[SandboxedJudge, str, Failure | None]:
        """A fault of the task's own kernel is an answer only if that kernel is asked about."""
        task = read_task(question.task, Path(question.example) if question.example else None)
        source = task.as_kernel(_source_of(question, task))
        if self._warm is None or self._warm[0] != task:
            say(f"opening {task.name}")
            self.close()
            self._warm = task, self._start_judge(task)
        judge = self._warm[1]
        try:
            _ = judge.setup
        except WrongStart as wrong:
            if source != task.start:
                raise
            return judge, source, wrong.failure
        return judge, source, None

    def _start_judge(self, task: TaskSources) -> SandboxedJudge:
        settings = self._settings
        sandbox = choose_sandbox(settings.sandbox, settings.python)
        # The task's own files too: the agent that names them may have written them.
        if not sandbox.isolation.admits_model_code:
            raise EnvironmentFault(
                "This machine allows neither namespaces nor Landlock, so code from a model would "
                "run with all the user's rights. The user can start `flopsmith mcp` with "
                "--sandbox docker, or accept that with --sandbox process."
            )
        return SandboxedJudge.alone(task, sandbox, settings.target, settings.timeout)


def _source_of(question: Question, task: TaskSources) -> str:
    if question.kernel is None:
        return task.start if question.source is None else question.source
    if question.source is not None:
        raise UsageError("Give `kernel` (a path) or `source` (the text), not both.")
    # A verdict quotes lines, and must not become a way to read any file.
    if "\n" in question.kernel or not question.kernel.endswith(".py"):
        raise UsageError("`kernel` is the path of a .py file. Pass a kernel's text as `source`.")
    return read_text(expanded(question.kernel))
