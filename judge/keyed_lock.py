"""Lets threads that ask the same question take turns, so that the second finds the answer."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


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
