"""The MCP tools for one kernel, as an agent reads them."""

from pathlib import Path
from typing import Annotated, NamedTuple

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

from flopsmith.agents.wording import describe_failure, describe_verdict
from flopsmith.cli.command import TASK_HELP
from flopsmith.cli.mcp_queue import CallQueue, Say
from flopsmith.export.outcome import Export
from flopsmith.files import expanded, read_text
from flopsmith.formats.registry import read_task
from flopsmith.formats.task import TaskSources
from flopsmith.graph.exporting import export_run
from flopsmith.graph.judges import Judges, OneShotCheck
from flopsmith.judge.interface import TaskJudge
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.wording import profile_text
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.objective import Goal, Mode
from flopsmith.report.result import RunDevice
from flopsmith.store.settings import BUILTIN, OF_THE_JUDGE, Given, Settings
from flopsmith.tuner.by_workload import tune_workloads
from flopsmith.tuner.search import TriedConfig
from flopsmith.tuner.tune import Effort, replaces

_Task = Annotated[str, Field(description=TASK_HELP)]
_Example = Annotated[
    str | None, Field(description="For FILE.py:FUNCTION, a script or pytest file that calls it.")
]
_Shape = str | dict[str, int | float | str]
_Shapes = Annotated[
    _Shape | list[_Shape] | None,
    Field(description='Shapes to time, in place of the task\'s: "rows=4096,cols=1024", or a list.'),
]
_Mode = Annotated[
    Mode | None,
    Field(
        description="training times the backward pass too. Default: as the task or example has it."
    ),
]
_Objective = Annotated[
    Goal | None,
    Field(description="The time that a winner must improve. Default: auto, which takes either."),
]
_MaxMemory = Annotated[
    float | None,
    Field(description="In training mode, the most peak memory for a winner, over the start's."),
]
_Kernel = Annotated[
    str | None,
    Field(description="The path of a kernel's .py file. Without it or `source`: the task's own."),
]
_Source = Annotated[
    str | None, Field(description="A kernel's whole Python source, in place of `kernel`.")
]
_Search = Annotated[Effort, Field(description="brief tries 8 to 28 configs; thorough, 20 to 84.")]


class Checked(Verdict):
    device: RunDevice


class Profiled(BaseModel):
    device: RunDevice
    failure: Failure | None = Field(default=None, description="Why there is no profile.")
    report: str | None = Field(default=None, description="The profile in words. Read this first.")
    profile: Profile | None = None


class Tuned(BaseModel):
    device: RunDevice
    summary: str
    changed: bool
    source: str = Field(description="The tuned kernel, or the given one if nothing beat it.")
    verdict: Verdict = Field(description="On `source`.")
    trials: list[TriedConfig] = Field(description="The fastest first. For ranking only.")


class _Question(NamedTuple):
    task: str
    kernel: str | None
    source: str | None
    example: str | None
    shape: _Shape | list[_Shape] | None
    mode: Mode | None
    max_memory: float | None
    objective: Goal | None

    @property
    def settings(self) -> Given:
        timing = {"shape": self.shape, "mode": self.mode, "max_memory": self.max_memory}
        return {"example": self.example or None, "objective": self.objective, **timing}


class KernelTools:
    """The judge of the last task stays warm."""

    def __init__(self, settings: Settings, judges: Judges, queue: CallQueue) -> None:
        self._settings, self._judges, self._queue = settings, judges, queue
        self._warm: tuple[TaskSources, TaskJudge] | None = None

    async def check(
        self,
        context: Context,
        task: _Task,
        kernel: _Kernel = None,
        source: _Source = None,
        example: _Example = None,
        shape: _Shapes = None,
        mode: _Mode = None,
        max_memory: _MaxMemory = None,
        objective: _Objective = None,
    ) -> Checked:
        """Judge a Triton kernel in a sandbox: is it right, and how fast is it?

        Compares it with the task's PyTorch reference on ragged and hidden shapes, and times it
        against the task's starting kernel. A wrong kernel is an answer: `correct` is false, and
        `failure` gives the kind, the cause and the line. `correct` is null if it compiles but
        cannot run on this machine. `speed.basis` is "measured" (with a 95% interval from `low`
        to `high`) or, with no GPU, "estimated".
        """
        question = _Question(task, kernel, source, example, shape, mode, max_memory, objective)
        return await self._queue.answer(context, lambda say: _check(self._open(question, say), say))

    async def profile(
        self,
        context: Context,
        task: _Task,
        kernel: _Kernel = None,
        source: _Source = None,
        example: _Example = None,
        shape: _Shapes = None,
        mode: _Mode = None,
        max_memory: _MaxMemory = None,
        objective: _Objective = None,
    ) -> Profiled:
        """Say where a Triton kernel's time goes, and what would make it faster.

        Gives launches, bytes moved against bytes needed, registers, spills, occupancy, the card's
        floor, and findings ranked by expected gain, each with a line and a technique. `at_floor`
        means that little is left to gain. A profile is no proof of correctness: use check.
        """
        question = _Question(task, kernel, source, example, shape, mode, max_memory, objective)
        return await self._queue.answer(
            context, lambda say: _profile(self._open(question, say), say)
        )

    async def tune(
        self,
        context: Context,
        task: _Task,
        kernel: _Kernel = None,
        source: _Source = None,
        search: _Search = "brief",
        example: _Example = None,
        shape: _Shapes = None,
        mode: _Mode = None,
        max_memory: _MaxMemory = None,
        objective: _Objective = None,
    ) -> Tuned:
        """Search a correct Triton kernel's block sizes, warps and stages.

        Returns the tuned source, its verdict and the table of configs tried. No file is written:
        save `source` yourself if `changed` is true. Tune a new algorithm before you compare it
        with another. It can take a minute or more.
        """
        asked = _Question(task, kernel, source, example, shape, mode, max_memory, objective)
        return await self._queue.answer(
            context, lambda say: _tune(search, self._open(asked, say), say)
        )

    async def export(
        self,
        context: Context,
        run: Annotated[str | None, Field(description="The folder of a finished run.")] = None,
        out: Annotated[
            str | None, Field(description="Where to write. Default: RUN/export.")
        ] = None,
        task: Annotated[str | None, Field(description=f"In place of `run`. {TASK_HELP}")] = None,
        kernel: _Kernel = None,
        source: _Source = None,
        example: _Example = None,
        shape: _Shapes = None,
        mode: _Mode = None,
        max_memory: _MaxMemory = None,
        objective: _Objective = None,
    ) -> Export:
        """Write a winner as a patch for `git apply`, a PyTorch op, and a test that checks it again.

        Give `run`. Or give `task` with your `kernel` or `source`: that is judged in a new folder in
        runs/, and exported only if it is right and faster than the start. Paths in the answer are
        relative to `folder`. The patch is not applied, and no file of the user's is overwritten.
        On a GPU, `speed.over_compiled` is the speedup over torch.compile: report it too.
        """
        question = _Question(
            task or "", kernel, source, example, shape, mode, max_memory, objective
        )
        if not (task if run is None else not any(question)):
            raise ToolError("Give `run` alone, or `task` with `kernel` or `source`.")

        def work(say: Say) -> Export:
            self.close_warm_judge()  # The export needs its worker.
            self._judges.require_isolation(self._settings)
            folder = self._judged_run(question, say) if run is None else Path(run)
            given = self._settings.model_dump(include=set(OF_THE_JUDGE), exclude_defaults=True)
            return export_run(folder, Path(out) if out else None, given, say, self._judges)

        return await self._queue.answer(context, work)

    def _judged_run(self, question: _Question, say: Say) -> Path:
        """The folder of a run whose one attempt is the agent's kernel, which has to win."""
        from flopsmith.graph.standalone import begin, drive

        if question.kernel is None and question.source is None:
            raise UsageError("Give the kernel to export, as `kernel` (a path) or `source`.")
        given = self._settings.model_dump(include=set(OF_THE_JUDGE))
        given |= {"model": BUILTIN, "rounds": 0, "tune": False}
        # With a line break, it is taken as source and not as a path.
        source = _source_of(question, _task_of(question)).removesuffix("\n") + "\n"
        given |= {"kernel": source, **question.settings}
        say("checking and timing the kernel")
        with begin(question.task, given, self._judges) as run:
            result = drive(run)
        if result.best.is_start:
            verdict = result.attempts[0].verdict
            why = (
                describe_failure(verdict.failure) if verdict.failure else describe_verdict(verdict)
            )
            raise UsageError(
                "Nothing was exported, as the kernel is not both right and faster than the start. "
                + " ".join([why, *result.notes])
            )
        return run.folder.path

    def _open(self, question: _Question, say: Say) -> OneShotCheck:
        task = _task_of(question)
        source = task.as_kernel(_source_of(question, task))
        if self._warm is None or self._warm[0] != task:
            say(f"opening {task.name}")
            self.close_warm_judge()
            # For the task's own files too: the agent that names them may have written them.
            self._judges.require_isolation(self._settings)
            self._warm = task, self._judges.open(task, self._settings)
        return OneShotCheck(self._warm[1], source)

    def close_warm_judge(self) -> None:
        if last := self._warm:
            self._warm = None
            last[1].close()


def _task_of(question: _Question) -> TaskSources:
    settings = Settings.of(question.settings)
    return read_task(question.task, settings.example, *settings.timing)


def _check(asked: OneShotCheck, say: Say) -> Checked:
    say("checking and timing the kernel")
    return Checked(**dict(asked.verdict()), device=RunDevice.of(asked.judge))


def _profile(asked: OneShotCheck, say: Say) -> Profiled:
    say("profiling the kernel")
    found, device = asked.profile(), RunDevice.of(asked.judge)
    if isinstance(found, Failure):
        return Profiled(device=device, failure=found)
    return Profiled(device=device, report=profile_text(found), profile=found)


def _tune(effort: Effort, asked: OneShotCheck, say: Say) -> Tuned:
    say("checking the kernel as it is")
    judge, source = asked.judge, asked.source
    answer = Tuned(
        device=RunDevice.of(judge),
        summary="not tuned: only a kernel that has passed the check can be",
        changed=False,
        source=source,
        verdict=asked.verdict(),
        trials=[],
    )
    if not answer.verdict.correct:
        return answer
    tuning = tune_workloads(judge, source, effort, say)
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


def _source_of(question: _Question, task: TaskSources) -> str:
    if question.kernel is None:
        return task.start if question.source is None else question.source
    if question.source is not None:
        raise UsageError("Give `kernel` (a path) or `source` (the text), not both.")
    # A verdict quotes lines, and must not become a way to read any file.
    if "\n" in question.kernel or not question.kernel.endswith(".py"):
        raise UsageError("`kernel` is the path of a .py file. Pass a kernel's text as `source`.")
    return read_text(expanded(question.kernel))
