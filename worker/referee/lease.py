"""A referee's lease on its GPU. The lock is held outside the sandbox, out of a runner's reach.

Timing needs the GPU alone. All other work shares it, and is paused whenever a timing waits, so
that an autotuner's search or a hung call in a runner holds nobody up. Compiles go on meanwhile.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from flopsmith.protocol.channel import Channel
from flopsmith.protocol.codec import decode
from flopsmith.protocol.machine import LeaseReply, LeaseRequest
from flopsmith.worker.isolation.spawner import RunnerProcess

Mode = Literal["none", "shared", "alone"]

CHECK_IN_SECONDS = 0.02
_LEAST_SHARE_SECONDS, _MOST_SHARE_SECONDS = 0.05, 0.25
"""Shared work goes on for half as long as it waited, within these, before it gives way."""
_ALONE_SECONDS = 1.0


class GpuLease:
    def __init__(self, channel: Channel | None = None) -> None:
        """Without the orchestrator's `channel`, it serves runners that touch no GPU."""
        self._channel = channel
        self._gpu: str | None = None
        self._synchronize: Callable[[], None] = lambda: None
        self._mode: Mode = "none"
        self._held_since = self._next_check_in = 0.0
        self._awake: set[RunnerProcess] = set()
        self._paused: set[RunnerProcess] = set()
        """These may be compiling."""
        self.paused_seconds = 0.0
        """In all. No kernel's time limit is charged for them."""

    def use(self, gpu: str, synchronize: Callable[[], None]) -> None:
        """Until a GPU is named, nothing waits."""
        self._gpu, self._synchronize = gpu, synchronize

    @contextmanager
    def held(self, mode: Mode) -> Iterator[None]:
        """Waits until `mode` is granted. Other referees may have the GPU in between."""
        before = self._mode
        self._change(mode)
        try:
            yield
        finally:
            self._change(before)

    def check_in(self) -> None:
        """Call it often. Shared work pauses here, with its runners, while a timing runs."""
        now = time.monotonic()
        if self._gpu and self._mode != "none" and now > self._next_check_in:
            self._next_check_in = now + CHECK_IN_SECONDS
            if not self._ask("to_keep"):
                self._give_way()

    def between_turns(self) -> None:
        """A long timing lets others in here, where no pair of samples is parted."""
        if self._mode == "alone" and time.monotonic() > self._held_since + _ALONE_SECONDS:
            self._give_way()

    def wake(self, runner: RunnerProcess) -> None:
        """While the GPU is held alone, only one runner is awake: none can slow a rival down."""
        if runner not in self._awake:
            if self._mode == "alone":
                self.freeze_runners()
            runner.thaw()
            self._awake.add(runner)
            self._paused.discard(runner)

    def forget(self, runner: RunnerProcess) -> None:
        self._awake.discard(runner)
        self._paused.discard(runner)

    def freeze_runners(self) -> None:
        for runners in (self._awake, self._paused):
            while runners:
                runners.pop().freeze()

    def _pause_runners(self) -> None:
        while self._awake:
            self._paused.add(runner := self._awake.pop())
            runner.pause()

    def _give_way(self) -> None:
        mode, awake = self._mode, list(self._awake)
        self._change("none")
        self._change(mode)
        for runner in awake if mode == "shared" else ():
            self.wake(runner)

    def _change(self, mode: Mode) -> None:
        held, self._mode = self._mode, mode
        if self._gpu is None or mode == held:
            return
        began = time.monotonic()
        if held != "none" or mode == "alone":
            self._pause_runners()
            self._synchronize()
        self._ask(mode)
        if mode == "alone":
            self.freeze_runners()
        self._held_since = time.monotonic()
        self.paused_seconds += (waited := self._held_since - began)
        share = min(max(waited / 2, _LEAST_SHARE_SECONDS), _MOST_SHARE_SECONDS)
        self._next_check_in = self._held_since + (share if mode == "shared" else _ALONE_SECONDS)

    def _ask(self, wants: Mode | Literal["to_keep"]) -> bool:
        assert self._gpu
        assert self._channel
        self._channel.send(LeaseRequest(self._gpu, wants))
        return decode(LeaseReply, self._channel.receive()).granted
