"""The referee's handle on one of the processes whose steps a verdict compares."""

import time
from contextlib import ExitStack
from typing import Self

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import Setting
from flopsmith.protocol.runner import TensorLayout
from flopsmith.protocol.step import MoreSteps, RunSteps
from flopsmith.worker.model.accuracy import Sketched
from flopsmith.worker.model.host import AppHost


class Side:
    """A runner that holds the app, with or without winners."""

    def __init__(self, host: AppHost, setting: Setting, seconds: float, trusted: bool) -> None:
        self._stack, self._seconds = ExitStack(), seconds
        self._runner = self._stack.enter_context(host.runner(setting, seconds, trusted))
        self._sketched: Sketched | None = None

    def begin(self, request: RunSteps) -> Self:
        """It works on while the referee turns to others."""
        self.request, self._sketched = request, None
        self._runner.allow(self._seconds)
        self._runner.send(request)
        return self

    def go_on(self) -> Self:
        """The end of a verdict freezes it, even in the midst of its steps."""
        self._runner.has_reply()
        return self

    def sketched(self) -> Sketched:
        if self._sketched is None:
            trajectory = self.go_on()._runner.reply_to(self.request)
            sizes = [sketch.size for step in trajectory.steps for sketch in step]
            if not trajectory.steps or min(sizes, default=0) < 0:
                raise Refused("forged_reply", "its process reported no steps")
            (numbers,) = self._runner.read([TensorLayout("float64", (sum(sizes),), (1,), 0)], "cpu")
            self._sketched = Sketched(trajectory, numbers)
        return self._sketched

    def turn(self, steps: int) -> tuple[float, float]:
        """Seconds a step, by the referee's own clock, and the host's share of a single step."""
        self._runner.allow(self._seconds)
        host_share = self._runner.ask(MoreSteps(min(steps, 1), goes_back=steps > 0))
        began = time.perf_counter()
        self._runner.ask(MoreSteps(steps))
        return time.perf_counter() - began, host_share

    def stop(self) -> None:
        self._stack.close()
