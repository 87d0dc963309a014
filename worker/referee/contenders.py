"""The sides of a benchmark behind one interface: kernels in their runners, and eager PyTorch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from flopsmith.protocol import runner as requests
from flopsmith.protocol.errors import Disturbed
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.measurements import StepReport, Trace
from flopsmith.protocol.runner import Transform
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.timed_calls import TimedCalls
from flopsmith.worker.timer import Timer

_TURNS_TO_READ_A_TRACE = 6

Samples = list[Tensor]
"""Some elements of each result of one call."""


class RivalFailed(Disturbed):
    """A kernel that has already passed stopped working, which is no fault of the candidate."""


class Contender(Protocol):
    def start(self, traced: bool, patience_seconds: float) -> None: ...

    def time(
        self, call: CheckedCall, transforms: list[Transform], layout: int, checked: bool
    ) -> None: ...

    def inspect(self, call: CheckedCall, seeds: list[int], keep: int | None) -> list[Samples]: ...

    def stop(self) -> Trace: ...


class EagerContender:
    """The task's reference, in the referee's own process."""

    def __init__(self, reference: Callable[..., Any], timer: Timer, lease: GpuLease) -> None:
        self._reference, self._timer, self._lease = reference, timer, lease
        self._calls: dict[str, TimedCalls] = {}

    def start(self, traced: bool, patience_seconds: float) -> None:
        self._timer.start(traced, patience_seconds)

    def time(
        self, call: CheckedCall, transforms: list[Transform], layout: int, checked: bool
    ) -> None:
        self._lease.freeze_runners()
        if (key := call.case.key) not in self._calls:
            self._calls[key] = TimedCalls(self._timer, call.arguments, call.expected.mutated)
        calls = ((self._reference, transform) for transform in transforms)
        with _as_rival():
            self._calls[key].take_turn(calls, layout, checked)

    def inspect(self, call: CheckedCall, seeds: list[int], keep: int | None) -> list[Samples]:
        return self._calls[call.case.key].inspect(seeds, keep=None)

    def stop(self) -> Trace:
        with _as_rival():
            return self._timer.stop()


class KernelContender:
    def __init__(self, kernel: Kernel, is_rival: bool) -> None:
        self._kernel, self._is_rival = kernel, is_rival
        self.seconds_a_turn: float | None = None
        """A turn holds the GPU alone, so it gets far less than the kernel's whole time limit."""

    def start(self, traced: bool, patience_seconds: float) -> None:
        with self._blame():
            request = requests.StartTimer(traced, patience_seconds)
            self._kernel.runner.ask(request, self._seconds_for_the_tracer)

    def time(
        self, call: CheckedCall, transforms: list[Transform], layout: int, checked: bool
    ) -> None:
        key, mutated = call.case.key, call.expected.mutated
        with self._blame():
            runner = self._kernel.runner
            runner.stage(key, call.arguments)
            if call.task.preparable:
                weights = call.task.weight_places(call.arguments)
                ahead = [[step for step in steps if step[0] in weights] for steps in transforms]
                runner.ask(requests.PrepareTurn(key, ahead), self.seconds_a_turn)
            request = requests.TimeCalls(key, mutated, transforms, layout, checked)
            runner.ask(request, self.seconds_a_turn)

    def inspect(self, call: CheckedCall, seeds: list[int], keep: int | None) -> list[Samples]:
        with self._blame():
            runner = self._kernel.runner
            found = runner.ask(requests.Inspect(call.case.key, seeds, keep), self.seconds_a_turn)
            if len(found) != len(seeds):
                raise Refused("forged_reply", "its process left calls out of its report")
            return [runner.read(layouts, "cpu") for layouts in found]

    def stop(self) -> Trace:
        if not self._kernel.is_running:  # It has failed, and its timer has ended with it.
            return Trace("lost", [])
        with self._blame():
            return self._kernel.runner.ask(requests.StopTimer(), self._seconds_for_the_tracer)

    def host_us(self, call: CheckedCall, calls: int) -> float:
        with self._blame():
            host_us = self._kernel.runner.ask(requests.TimeHost(call.case.key, calls))
            if not 0 < host_us < math.inf:
                raise Refused("forged_reply", "its process reported a host time that no call takes")
            return host_us

    def restart(self) -> None:
        """In a new process, whose first turn loads the kernel and so has no time limit yet."""
        self._kernel.reset()
        self.seconds_a_turn = None

    def step(self, call: CheckedCall) -> StepReport:
        with self._blame():
            return self._kernel.runner.ask(requests.DescribeStep(call.case.key))

    def kept(self, call: CheckedCall) -> list[Tensor]:
        with self._blame():
            runner = self._kernel.runner
            return runner.read(runner.ask(requests.SendKept(call.case.key)))

    @property
    def _seconds_for_the_tracer(self) -> float | None:
        """Other jobs wait meanwhile. A recurrent network's 100,000 records take seconds to read."""
        return self.seconds_a_turn and _TURNS_TO_READ_A_TRACE * self.seconds_a_turn

    @contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            if not self._is_rival:
                raise
            self._kernel.reset()
            raise RivalFailed(refusal.message) from refusal


@contextmanager
def _as_rival() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise RivalFailed(refusal.message) from refusal
