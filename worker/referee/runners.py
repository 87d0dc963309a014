"""The referee's handles on its runners. Nothing that comes back from one is trusted."""

import hashlib
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar

from torch import Tensor

from flopsmith.protocol import runner as requests
from flopsmith.protocol.channel import ChannelClosed, Request
from flopsmith.protocol.codec import Json, Malformed
from flopsmith.protocol.errors import (
    Disturbed,
    EnvironmentFault,
    FlopsmithError,
    InternalError,
    is_out_of_memory,
)
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.protocol.recording import DATA_FILE
from flopsmith.protocol.runner import Argument, DeviceName, TensorLayout
from flopsmith.worker.arena import Arena
from flopsmith.worker.isolation.spawner import Spawner
from flopsmith.worker.modules import write_files
from flopsmith.worker.referee.large_weights import ROLLED
from flopsmith.worker.referee.lease import CHECK_IN_SECONDS, GpuLease
from flopsmith.worker.tensors import Arguments, map_tensors, tensors_in
from flopsmith.worker.triton_api.startup import copy_cache, copy_launchers

_Value = TypeVar("_Value")

SAVED_CACHE = "compiled-"
"""Begins the names of the folders that outlive a referee."""
_MOST_SAVED_CACHES = 32
_MOST_DRY_RUNS_AT_ONCE = 16
_PREPARE_SECONDS = 180
_COMPILER_LINES = 6
_FORGED = "its process sent a reply that the judge did not write"


class RunnerBug(InternalError):
    """A runner says that flopsmith's own code failed in it. A candidate could make it say so."""


@dataclass(frozen=True)
class RunnerSetup:
    """What all runners of a task have in common."""

    spawner: Spawner
    lease: GpuLease
    device: DeviceName
    card: Card
    tf32: bool
    sealed: bool = True
    """False for PyTorch's own compiler, which replaces functions as no kernel may, and for a kernel
    that has passed in a sealed runner: verifying the seal costs as much as a small call."""
    timed: bool = True
    """False spares a runner the start of the GPU's tracer."""
    files: dict[str, str] = field(default_factory=dict)
    """For each runner's folder."""
    weights: dict[str, int] | None = None
    """As `Configure` has them."""

    def new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="runner-", dir=Path.cwd())).resolve()
        write_files(folder, self.files)
        return folder


class Runner:
    """One runner process. `seconds` is all the time that the referee will wait for its kernel."""

    def __init__(self, setup: RunnerSetup, folder: Path, seconds: float) -> None:
        self.folder = folder
        self.alive = True
        self._setup, self._lease = setup, setup.lease
        self._child = setup.spawner.spawn(folder)
        self._arena = Arena(self._child.arena_fd)
        self._staged: dict[str, Arguments] = {}
        self.allow(seconds)
        config = requests.Configure(setup.device, setup.card, setup.tf32, setup.weights)
        self._child.channel.send(config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def allow(self, seconds: float) -> None:
        self._limit = self._left = seconds

    def extend(self, seconds: float) -> None:
        """Grants time for work of the judge's own, which the kernel is not to pay for."""
        self._left += seconds

    def prepare(self) -> None:
        limit = self._limit
        self.allow(_PREPARE_SECONDS)
        try:
            self.ask(requests.Prepare(self._setup.sealed, self._setup.timed))
        except Refused as refusal:
            if is_out_of_memory(refusal):
                raise Disturbed(refusal.message) from refusal
            raise EnvironmentFault(
                f"A runner could not start, before any kernel was loaded: {refusal.message}\n"
                "Run `flopsmith doctor` to check the GPU and the sandbox."
            ) from refusal
        self.allow(limit)

    def ask(self, request: Request[_Value], within: float | None = None) -> _Value:
        """Raises `Refused` if the kernel fails, or takes longer than is left or than `within`."""
        self.send(request)
        return self.reply_to(request, within)

    def send(self, request: Request[_Value]) -> None:
        self._lease.check_in()
        self._lease.wake(self._child)
        try:
            self._child.channel.send(request, timeout=max(self._left, 0.01))
        except (TimeoutError, ChannelClosed) as error:
            raise self._lost(error, self._limit) from None

    def has_reply(self) -> bool:
        """Lets it work on, for a referee that waits for several runners at once."""
        self._lease.wake(self._child)
        return self._child.channel.has_message(0)

    def reply_to(self, request: Request[_Value], within: float | None = None) -> _Value:
        is_shorter = within is not None and within < self._left
        try:
            data = self._receive(min(self._left, within or self._left))
        except (TimeoutError, ChannelClosed) as error:
            raise self._lost(error, within if is_shorter and within else self._limit) from None
        try:
            return request.read_reply(data)
        except Malformed as error:
            raise Refused("forged_reply", _FORGED) from error
        except (FlopsmithError, Disturbed) as error:
            raise RunnerBug(str(error)[:2000]) from None
        except Refused as refusal:
            if refusal.code == "gpu_hang":
                self.stop()
            if "PassManager::run failed" in refusal.message:
                message = refusal.message + self._compiler_output()
                raise Refused(refusal.code, message, refusal.line) from None
            raise

    def stage(self, key: str, arguments: Arguments) -> None:
        """Sends the arguments, unless the runner has these very ones under `key`."""
        if self._staged.get(key) is arguments:
            return
        rolled = []
        for at, tensor in enumerate(tensors_in(arguments)):
            if tensor in ROLLED:
                base, amount = ROLLED[tensor]
                if (name := f"weight {id(base)}") not in self._staged:
                    self.stage(name, (base,))
                rolled.append((at, name, amount))
        emptied = map_tensors(lambda t: t.new_empty(0) if t in ROLLED else t, arguments)
        self.ask(requests.Stage(key, self._arena.write(emptied if rolled else arguments), rolled))
        self._staged[key] = arguments

    def read(self, layouts: list[TensorLayout], device: str | None = None) -> list[Tensor]:
        try:
            return [self._arena.tensor(layout, device or self._setup.device) for layout in layouts]
        except Malformed as error:
            raise Refused("forged_reply", _FORGED) from error

    def is_sound(self) -> bool:
        try:
            if self.alive:
                self.ask(requests.Ping())
        except Refused:
            return False
        return self.alive

    def stop(self) -> None:
        self.alive = False
        self._lease.forget(self._child)
        self._child.stop()

    def _receive(self, seconds: float) -> Json:
        def clock() -> float:
            return time.monotonic() - self._lease.paused_seconds

        began, channel = clock(), self._child.channel
        try:
            while not channel.has_message(CHECK_IN_SECONDS):
                if clock() > began + seconds:
                    raise TimeoutError
                self._lease.check_in()
            return channel.receive(timeout=max(began + seconds - clock(), 0.01))
        finally:
            self._left -= clock() - began

    def _lost(self, error: Exception, limit: float) -> Refused:
        if isinstance(error, TimeoutError):
            refusal = Refused("timeout", f"it did not finish within {limit:.3g} s")
        else:
            cause = f"its process {self._child.cause_of_death()}{self._compiler_output()}"
            refusal = Refused("crashed", cause)
        self.stop()
        return refusal

    def _compiler_output(self) -> str:
        """When Triton's compiler fails or crashes, the cause is only on stderr."""
        lines = re.findall(r"^.*(?:error: |LLVM ERROR|Assertion ).*$", self._child.output(), re.M)
        return "".join(f"\n{line[-300:]}" for line in lines[:_COMPILER_LINES])


class Kernel:
    """A kernel's source, with the runner that holds it.

    Its folder, and so its compile cache, is its own: no kernel can replace another's code.
    """

    def __init__(
        self, setup: RunnerSetup, source: str, seconds: float, launchers_of: "Kernel | None" = None
    ) -> None:
        """It starts with what `save_cache` kept of the same source, in any earlier referee."""
        self.source = source
        self.folder = setup.new_folder()
        self.gpu_seconds: float | None = None
        """How long its queued work may keep the GPU, if there is a limit."""
        self._setup, self._seconds = setup, seconds
        self._runner: Runner | None = None
        self._is_loaded = False
        digest = hashlib.sha256(f"{setup.tf32} {source}".encode()).hexdigest()[:20]
        self._saved = self.folder.with_name(SAVED_CACHE + digest)
        if launchers_of:
            copy_launchers(launchers_of.folder, self.folder)
        copy_cache(self._saved, self.folder)

    def prepare(self) -> Runner:
        """Starts the runner without importing the kernel, which may still be compiling."""
        if self._runner is None or not self._runner.alive:
            self._runner, self._is_loaded = Runner(self._setup, self.folder, self._seconds), False
            self._runner.prepare()
        return self._runner

    @property
    def runner(self) -> Runner:
        """With the kernel imported."""
        runner = self.prepare()
        if not self._is_loaded:
            runner.ask(requests.Load(self.source, self.gpu_seconds))
            self._is_loaded = True
        return runner

    @property
    def is_running(self) -> bool:
        return self._runner is not None and self._runner.alive

    def allow(self, seconds: float) -> None:
        self._seconds = seconds
        if self._runner:
            self._runner.allow(seconds)

    def reset(self) -> None:
        """Ends the runner. An illegal access leaves a process without a usable GPU."""
        if self._runner:
            self._runner.stop()

    def recover(self, refusal: Refused) -> None:
        """Keeps the runner if its kernel only raised an error, as a new one is slow on a GPU."""
        only_raised = refusal.kind in ("compile", "runtime") and self._is_loaded
        holds_memory = is_out_of_memory(refusal)
        if holds_memory or not (only_raised and self._runner and self._runner.is_sound()):
            self.reset()

    def save_cache(self) -> None:
        copy_cache(self.folder, self._saved)
        saved = sorted(self.folder.parent.glob(f"{SAVED_CACHE}*"), key=os.path.getmtime)
        # The oldest is the start's, which every referee needs.
        for folder in saved[1:-_MOST_SAVED_CACHES]:
            shutil.rmtree(folder, ignore_errors=True)

    def discard(self) -> None:
        self.reset()
        shutil.rmtree(self.folder, ignore_errors=True)


def parallelism() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_DRY_RUNS_AT_ONCE)


class DryRuns:
    """Compiles kernels side by side, each in a runner that is used once and touches no GPU."""

    def __init__(self, setup: RunnerSetup, task_files: dict[str, str]) -> None:
        self._task_files = {name: text for name, text in task_files.items() if name != DATA_FILE}
        self._for_a_gpu = setup.device == "cuda"
        self._setup = replace(setup, device="meta", lease=GpuLease())
        self._pool = ThreadPoolExecutor(parallelism())

    def start(
        self, source: str, inputs: list[Argument], folder: Path, seconds: float, count: bool = True
    ) -> Future[DryRun]:
        """The binaries land in `folder`. None among `inputs` is a shape that has no layout."""
        request = requests.CompileOnly(source, inputs, count, self._for_a_gpu)
        return self._pool.submit(self._run, request, folder, seconds)

    def grow_sizes(
        self, request: requests.GrowSizes, seconds: float
    ) -> Future[requests.SizeReport]:
        """In a folder of its own, because it needs the task's files."""
        return self._pool.submit(self._grow_sizes, request, seconds)

    def _grow_sizes(self, request: requests.GrowSizes, seconds: float) -> requests.SizeReport:
        folder = replace(self._setup, files=self._setup.files | self._task_files).new_folder()
        try:
            with Runner(self._setup, folder, seconds) as runner:
                return runner.ask(request)
        except Refused:
            return requests.SizeReport(is_whole=False)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _run(self, request: requests.CompileOnly, folder: Path, seconds: float) -> DryRun:
        if None in request.inputs:
            return DryRun(gap="The task's inputs cannot be laid out without making their values.")
        try:
            with Runner(self._setup, folder, seconds) as runner:
                return runner.ask(request)
        except Refused as refusal:
            return DryRun(failure=refusal.failure)
        except RunnerBug as bug:
            return DryRun(gap=str(bug))
