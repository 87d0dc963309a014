"""The referee's handle on one runner."""

import os
import threading

from flopsmith.protocol.channel import Channel, ChannelClosed
from flopsmith.protocol.codec import Message

_ANSWER_SECONDS = 30.0


class Child:
    def __init__(self, channel: Channel, arena_fd: int, supervisor: Channel) -> None:
        self.channel = channel
        self.arena_fd = arena_fd
        """A memory file that both sides hold. Either can grow it; neither can shrink it."""
        self._supervisor = supervisor
        self._lock = threading.RLock()
        self._is_stopped = False
        self._report: Message = {"output": "", "cause": None}

    def output(self) -> str:
        """The last 8 KB of its stdout and stderr. Still there after `stop`."""
        return str(self._order("report")["output"])

    def freeze(self) -> None:
        """Suspend it and all that it started."""
        self._order("freeze")

    def thaw(self) -> None:
        self._order("thaw")

    def cause_of_death(self) -> str:
        """Once the channel has closed: a phrase such as `crashed with SIGSEGV`."""
        return self._order("explain")["cause"] or "lost the process that watched over it"

    def stop(self) -> None:
        """Kill it and all that it started, wait for that, and close channel and arena."""
        with self._lock:
            if self._is_stopped:
                return
            self._is_stopped = True
            self._order("stop")
            self._supervisor.close()
            self.channel.close()
            os.close(self.arena_fd)

    def _order(self, order: str) -> Message:
        with self._lock:
            try:
                self._supervisor.send({"order": order}, _ANSWER_SECONDS)
                self._report |= self._supervisor.receive(_ANSWER_SECONDS)
            except (ChannelClosed, TimeoutError):
                self._supervisor.close()  # The spawner kills whatever a lost keeper leaves.
            return self._report
