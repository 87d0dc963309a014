"""Notices a kernel that never finishes, which would keep the GPU even with its process frozen."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from flopsmith.protocol.channel import Channel
from flopsmith.protocol.failures import Failure


class Watchdog:
    """Once `gpu_seconds` is set, it refuses a request whose work takes longer, and exits."""

    def __init__(self) -> None:
        self.gpu_seconds: float | None = None
        self._is_busy = threading.Event()
        self._requests = 0
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, channel: Channel) -> Iterator[None]:
        if self.gpu_seconds and self._thread is None:
            self._thread = threading.Thread(target=self._watch, args=(channel,), daemon=True)
            self._thread.start()
        self._requests += 1
        self._is_busy.set()
        try:
            yield
        finally:
            self._is_busy.clear()

    def _watch(self, channel: Channel) -> None:
        while self._is_busy.wait():
            before = self._requests
            time.sleep(1)
            if self._requests == before and self._is_busy.is_set() and self._gpu_is_stuck():
                message = f"its work kept the GPU for over {self.gpu_seconds:.0f} s"
                channel.send(Failure.of("gpu_hang", message))
                os._exit(1)

    def _gpu_is_stuck(self) -> bool:
        def wait_for_queued_work() -> None:
            with suppress(RuntimeError):
                torch.cuda.default_stream().record_event().synchronize()

        waiting = threading.Thread(target=wait_for_queued_work, daemon=True)
        waiting.start()
        waiting.join(self.gpu_seconds)
        waiting.join(1)  # The first wait may have passed while the process was frozen.
        return waiting.is_alive()
