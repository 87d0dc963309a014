"""One question to the judge about one kernel, with no agents and no run folder."""

from pathlib import Path
from typing import Any, Self

from flopsmith.files import expanded
from flopsmith.formats.registry import read_text
from flopsmith.graph.intake import find_task
from flopsmith.judge.client import SandboxedJudge, WrongStart
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.failures import Failure
from flopsmith.report.result import Device
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.store.settings import Settings


class Subject:
    """Without `kernel`, the task's own, whose faults are then an answer and not an error."""

    def __init__(self, task: str | Path, kernel: str | Path | None, given: dict[str, Any]) -> None:
        settings = Settings.of(given)
        sources = find_task(task, settings)
        self.task = sources.name
        self.source = sources.start if kernel is None else sources.as_kernel(_source_of(kernel))
        self._is_start = self.source == sources.start
        sandbox = choose_sandbox(settings.sandbox, settings.python)
        self.isolation = sandbox.isolation
        self.judge = SandboxedJudge.alone(sources, sandbox, settings.target, settings.timeout)
        self.device = Device.of(self.judge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.judge.close()

    def verdict(self) -> Verdict:
        failure = self._own_failure()
        verdict = Verdict.refusal(failure) if failure else self.judge.check(self.source)
        if verdict.failure and verdict.failure.code == "needs_compiler":
            raise EnvironmentFault(verdict.failure.message)
        return verdict

    def starts_from_eager(self) -> bool:
        """Raises `WrongStart` if the task's own kernel is refused."""
        setup = self.judge.setup
        return setup.starts_from_eager(self.judge.dry_run(setup.start_source))

    def profile(self) -> Profile | Failure:
        return self._own_failure() or self.judge.profile(self.source, counters=True)

    def _own_failure(self) -> Failure | None:
        try:
            _ = self.judge.setup
        except WrongStart as wrong:
            if not self._is_start:
                raise
            return wrong.failure
        return None


def _source_of(kernel: str | Path) -> str:
    is_source = isinstance(kernel, str) and "\n" in kernel
    return str(kernel) if is_source else read_text(expanded(kernel))
