"""Where a command gets its judges, and the one-shot check that needs nothing more."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flopsmith.formats.registry import built_in_tasks, read_kernel, read_task
from flopsmith.formats.task import TaskSources
from flopsmith.judge.client import SandboxedJudge, WrongStart
from flopsmith.judge.interface import Judge, TaskJudge
from flopsmith.judge.pool import Pool
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.objective import Mode
from flopsmith.protocol.sandbox import Isolation
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.store.settings import Settings
from flopsmith.worker.isolation.limits import GB, machine_memory

# Estimates of what the judge of one task takes, with its runners and compilers.
_CORES_A_TASK = 2
_GPU_MEMORY_A_TASK: dict[Mode, int] = {"forward": 10 * 10**9, "training": 20 * 10**9}
_MEMORY_A_TASK_WITH_GPU, _MEMORY_A_TASK_WITHOUT_GPU = 8 * GB, 2 * GB


class Judges:
    """Opens the judges of one command. They share a pool of workers, so torch is imported once.

    Any thread may use it. Closing it ends all workers.
    """

    def __init__(self) -> None:
        self._pools: dict[tuple[str, Path | None], Pool] = {}
        self._lock = threading.Lock()

    def open(self, task: TaskSources, settings: Settings) -> TaskJudge:
        """A judge that has imported the task. Closing it hands its workers on to the next."""
        return SandboxedJudge.of(task, self.pool(settings), settings.target, settings.timeout)

    def pool(self, settings: Settings) -> Pool:
        """The same for all runs, unless those of a resumed benchmark store different sandboxes."""
        with self._lock:
            if (key := (settings.sandbox, settings.python)) not in self._pools:
                self._pools[key] = Pool(choose_sandbox(*key))
            return self._pools[key]

    def start_worker(self, settings: Settings) -> None:
        """Lets a local worker import torch while the caller imports LangGraph."""
        # An image or a cluster can take minutes, which a mistyped flag must not wait for.
        if settings.sandbox != "ray" and self.isolation(settings).name != "docker":
            self.pool(settings).start_one()

    def isolation(self, settings: Settings) -> Isolation:
        return self.pool(settings).sandbox.isolation

    def require_isolation(self, settings: Settings) -> None:
        """For code that this user has not written."""
        if not self.isolation(settings).admits_model_code:
            raise EnvironmentFault(
                "This machine allows neither namespaces nor Landlock, so code from a model or from "
                "someone else's folder would run with all your rights. Start flopsmith with "
                "--sandbox docker, or accept that with --sandbox process."
            )

    def tasks_at_a_time(self, settings: Settings, mode: Mode = "forward") -> int:
        """How many there is room for. Raises if the sandbox, Python or target cannot be had."""
        with closing(self.open(read_task(built_in_tasks()[0]), settings)) as judge:
            gpu = judge.machine.device if judge.has_gpu else None
        if settings.sandbox == "ray":
            return len(self.pool(settings).sandbox.places(None))
        cores = len(os.sched_getaffinity(0))
        cards = max(len(judge.machine.same_model), 1)
        gpu_memory = cards * gpu.memory_bytes if gpu else None
        return tasks_that_fit(cores, machine_memory(), gpu_memory, mode)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()


def starts_from_eager(judge: Judge) -> bool:
    """Whether the starting kernel is eager PyTorch."""
    return judge.setup.starts_from_eager(judge.dry_run(judge.setup.start_source))


def tasks_that_fit(cores: int, memory: int, gpu_memory: int | None, mode: Mode = "forward") -> int:
    """How many tasks one machine can judge at a time. Sizes are in bytes."""
    by_memory = memory // _MEMORY_A_TASK_WITHOUT_GPU
    if gpu_memory is not None:
        by_memory = min(memory // _MEMORY_A_TASK_WITH_GPU, gpu_memory // _GPU_MEMORY_A_TASK[mode])
    return max(min(cores // _CORES_A_TASK, by_memory), 1)


@dataclass(frozen=True)
class OneShotCheck:
    """Questions to the judge about one kernel, with no agents and no run folder."""

    judge: TaskJudge
    source: str

    def verdict(self) -> Verdict:
        failure = self._failure_as_the_start()
        verdict = Verdict.refusal(failure) if failure else self.judge.check(self.source)
        if verdict.failure and verdict.failure.code == "needs_compiler":
            raise EnvironmentFault(verdict.failure.message)
        return verdict

    def profile(self) -> Profile | Failure:
        return self._failure_as_the_start() or self.judge.profile(self.source, counters=True)

    def _failure_as_the_start(self) -> Failure | None:
        """A wrong start is an answer if the question is about that kernel, and else an error."""
        try:
            _ = self.judge.setup
        except WrongStart as wrong:
            if self.source != self.judge.task.start:
                raise
            return wrong.failure
        return None


@contextmanager
def one_shot_check(
    task: str | Path, kernel: str | Path | None, settings: Settings, judges: Judges
) -> Iterator[OneShotCheck]:
    """`kernel` is a path, source of several lines, or None for the task's own."""
    sources = read_task(task, settings.example, *settings.timing)
    source = sources.start if kernel is None else read_kernel(sources, kernel)
    with closing(judges.open(sources, settings)) as judge:
        yield OneShotCheck(judge, source)
