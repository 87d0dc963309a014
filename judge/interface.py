"""What agents and runs may ask of the judge."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from flopsmith.formats.task import TaskSources
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card, Machine
from flopsmith.protocol.referee import QuickTime


class KeyedLock:
    def __init__(self) -> None:
        self._released = threading.Condition()
        self._held: set[Hashable] = set()

    @contextmanager
    def on(self, *key: Hashable) -> Iterator[None]:
        with self._released:
            self._released.wait_for(lambda: key not in self._held)
            self._held.add(key)
        try:
            yield
        finally:
            with self._released:
                self._held.remove(key)
                self._released.notify_all()


class Judge(Protocol):
    """Kernels are passed as source text. A bad kernel is an answer, never an exception."""

    @property
    def setup(self) -> Setup: ...

    @property
    def parallelism(self) -> int:
        """How many variants `dry_run_variants` compiles at once."""

    def check(self, source: str, best: str | None = None) -> Verdict:
        """The full verdict. `best` is a third kernel to time it against."""

    def profile(self, source: str) -> Profile | Failure: ...

    def dry_run(self, source: str) -> DryRun: ...

    def dry_run_variants(self, sources: Sequence[str], at: int | None = None) -> list[DryRun]:
        """Compiles them side by side, under a short time limit. `at` chooses one workload."""

    def time_quickly(self, sources: Sequence[str], at: int | None = None) -> list[QuickTime]:
        """Cheap times for variants of a correct kernel: measured on a GPU, else estimated."""


class TaskJudge(Judge, Protocol):
    """All that a run or a command uses of the judge. `SandboxedJudge` is the real one."""

    task: TaskSources
    """With its task.py, whichever format it came in."""
    machine: Machine
    card: Card
    has_gpu: bool

    def check(self, source: str, best: str | None = None, thorough: bool = True) -> Verdict: ...

    def start_peers(self, timed: bool) -> None: ...

    def compiled_so_far(self) -> Speed | None: ...

    def check_against_peers(
        self, source: str, patience: float, say: Callable[[str], None], tuned: bool = True
    ) -> Verdict: ...

    def profile(self, source: str, counters: bool = False) -> Profile | Failure: ...

    def missing_compiler(self) -> str | None: ...

    def restart(self) -> None: ...

    def close(self) -> None: ...
