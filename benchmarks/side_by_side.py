"""Works on several tasks at a time, as far as one card's memory allows."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from flopsmith.protocol.errors import EnvironmentFault

_GB_OF_THE_CARD = 70


class Room:
    """Lets a task begin while there is a job for it and its estimate fits. One always may."""

    def __init__(self, jobs: int, gb: float) -> None:
        self._jobs, self._gb = jobs, gb
        self._taken, self._changed = list[float](), threading.Condition()

    @contextmanager
    def taken(self, gb: float) -> Iterator[None]:
        def fits() -> bool:
            return len(self._taken) < self._jobs and sum(self._taken) + gb <= self._gb

        with self._changed:
            self._changed.wait_for(lambda: not self._taken or fits())
            self._taken.append(gb)
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove(gb)
                self._changed.notify_all()


def side_by_side(work: Callable[[str], None], gigabytes: Mapping[str, float], jobs: int) -> None:
    """A fault of the environment, such as a full GPU, gets a second try alone."""
    room = Room(jobs, _GB_OF_THE_CARD)

    def in_the_room(name: str) -> None:
        for gb in (gigabytes[name], math.inf):
            try:
                with room.taken(gb):
                    return work(name)
            except EnvironmentFault as fault:
                print(f"{name}: {fault}", flush=True)
        return None

    # The largest must take turns, so they begin first, and the small ones fill the gaps.
    names = sorted(gigabytes, key=gigabytes.__getitem__, reverse=True)
    with ThreadPoolExecutor(max(len(names), 1)) as threads:
        list(threads.map(in_the_room, names))
