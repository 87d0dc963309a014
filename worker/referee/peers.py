"""What kernels are measured against: `torch.compile`, and the card's own ceilings."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flopsmith.protocol import runner as requests
from flopsmith.protocol.errors import Disturbed, is_out_of_memory
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Ceilings
from flopsmith.protocol.measurements import COMPILED
from flopsmith.protocol.objective import Mode
from flopsmith.protocol.referee import Compiles
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.lease import CHECK_IN_SECONDS, GpuLease
from flopsmith.worker.referee.runners import Kernel, RunnerBug, RunnerSetup
from flopsmith.worker.runner.kernel import peer_source
from flopsmith.worker.timer import Timer

_OPTIONS: dict[str, dict[str, bool]] = {
    "default": {},
    "coordinate descent": {"coordinate_descent_tuning": True},
    "max-autotune": {"coordinate_descent_tuning": True, "max_autotune": True},
}
_SETTINGS: dict[Mode, list[str]] = {
    # The default is ready first. Inductor's search varies, so it gets the better of two.
    "forward": ["default", "max-autotune", "max-autotune"],
    # Searching every product of both passes takes minutes.
    "training": ["default", "coordinate descent"],
}
_SECONDS_A_COMPILE = 600
_PAUSES_FOR_ROOM = (0, 2, 15)
_NO_ROOM = "it ran out of GPU memory"
_COPY_BYTES = 2**29
_MATRIX_SIDE = 4096
_CEILING_CALLS = 7


class CompiledPeers:
    """Compiles the task's reference in runners of its own, side by side, a little at a time."""

    def __init__(
        self,
        setup: RunnerSetup,
        files: dict[str, str],
        calls: list[CheckedCall],
        start: Kernel,
        tuned: bool,
    ) -> None:
        self._setup, self._calls = replace(setup, sealed=False, files={}), calls
        self._files, self._start = files, start
        settings = enumerate(_SETTINGS[calls[0].task.mode] if tuned else ["default"])
        self._settings = {f"{COMPILED} {number}: {one}": one for number, one in settings}
        self._pending = {name: self._compile(name) for name in self._settings}
        self._failures: dict[str, str] = {}
        self._worked_seconds = 0.0
        self.ready: dict[str, Kernel] = {}

    def work(self, seconds: float) -> Compiles:
        """The caller shares the GPU. Between two calls the runners are frozen."""
        lease, until = self._setup.lease, time.monotonic() + seconds
        while self._pending and time.monotonic() < until:
            began = time.monotonic() - lease.paused_seconds
            self._pending = {
                name: rest for name, rest in self._pending.items() if next(rest, False)
            }
            time.sleep(CHECK_IN_SECONDS)
            lease.check_in()
            self._worked_seconds += time.monotonic() - lease.paused_seconds - began
        ready, pending = ([self._settings[n] for n in of] for of in (self.ready, self._pending))
        return Compiles(ready, pending, self._failures)

    def discard(self) -> None:
        """Frees their memory on the GPU."""
        while self.ready:
            self.ready.popitem()[1].discard()
        self._pending.clear()

    def _compile(self, name: str) -> Iterator[bool]:
        """Yields whenever it would have to wait. Other jobs may fill the GPU for a while."""
        setting = self._settings[name]
        for pause_seconds in _PAUSES_FOR_ROOM:
            until = time.monotonic() + pause_seconds
            while time.monotonic() < until:
                yield True
            yield from self._try_compile(name)
            if name in self.ready or self._failures[setting] != _NO_ROOM:
                return

    def _try_compile(self, name: str) -> Iterator[bool]:
        setting = self._settings[name]
        source = peer_source(self._files, _OPTIONS[setting])
        peer = Kernel(self._setup, source, _SECONDS_A_COMPILE, self._start)
        try:
            runner = peer.runner
            runner.ask(requests.StartTimer(traced=False))
            for call in self._calls:
                runner.stage(key := call.case.key, call.arguments)
                runner.send(first := requests.TimeCalls(key, call.expected.mutated, [[]], 0, False))
                while not runner.has_reply():
                    if self._worked_seconds > _SECONDS_A_COMPILE:
                        raise Refused("timeout", f"it took over {_SECONDS_A_COMPILE} s to compile")
                    yield True
                runner.reply_to(first)
            runner.ask(requests.StopTimer())
            self.ready[name] = peer
        except (Refused, RunnerBug, Disturbed) as error:
            why = " ".join(str(error).split())
            self._failures[setting] = _NO_ROOM if is_out_of_memory(why) else why[:300]
        finally:
            if name not in self.ready:
                peer.discard()


def measure_ceilings(timer: Timer, lease: GpuLease) -> Ceilings:
    """By the method that times the kernels."""

    def seconds(call: Callable[[], Any]) -> float:
        for patience_seconds in (0, 1):
            timer.start(True, patience_seconds)
            for _ in range(_CEILING_CALLS):
                timer.time(call)
            if calls := timer.stop().calls:
                return statistics.median(timed.sample.span_us for timed in calls) / 1e6
        raise Disturbed("the GPU's trace lost records")

    def product(dtype: torch.dtype) -> Callable[[], Any]:
        # Random values: a card multiplies zeros faster.
        left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE, dtype=dtype, device="cuda")
        return lambda: left @ right

    tf32, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, False
    try:
        with lease.held("shared"):  # First calls load libraries.
            source, destination = torch.randn(2, _COPY_BYTES // 4, device="cuda")
            calls: list[Callable[[], Any]] = [partial(destination.copy_, source), source.neg]
            calls += [product(torch.float16), product(torch.float32)]
            for call in calls:
                call()
        with lease.held("alone"):
            copy, negate, fp16, fp32 = map(seconds, calls)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32
    flops = 2 * _MATRIX_SIDE**3
    return Ceilings(2 * _COPY_BYTES / min(copy, negate), flops / fp16, flops / fp32, measured=True)
