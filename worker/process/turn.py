"""A referee's turn on its GPU. The lock is held outside the sandbox, where no runner can get it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from flopsmith.worker.wire import Channel

Mode = Literal["none", "shared", "alone"]
"""Timing needs the card alone, other GPU work may share it, and compiling needs none."""


class Turn:
    """Close it before each reply, which ends the turn on the other side."""

    def __init__(self, line: Channel) -> None:
        self._line = line
        self._card: str | None = None
        self._settle: Callable[[], None] = lambda: None
        self._mode: Mode = "none"

    def use(self, card: str, settle: Callable[[], None]) -> None:
        """Until a card is named, nothing waits. `settle` waits for the work queued on it."""
        self._card, self._settle = card, settle

    def take(self, mode: Mode) -> None:
        """Waits until it is granted. Another referee may have a turn in between."""
        if self._card is None or mode == self._mode:
            return
        held, self._mode = self._mode, mode
        if held != "none":
            self._settle()
        self._line.send({"turn": mode, "card": self._card})
        self._line.receive()

    @contextmanager
    def meanwhile(self, mode: Mode) -> Iterator[None]:
        before = self._mode
        self.take(mode)
        try:
            yield
        finally:
            self.take(before)

    def close(self) -> None:
        self.take("none")
