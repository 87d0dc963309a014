"""A lock on one GPU, for all threads, processes and users of a machine.

It is a pair of `flock`s, which the kernel releases however their holder ends.
"""

import fcntl
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flopsmith.worker.errors import EnvironmentFault

FOLDER_VARIABLE = "FLOPSMITH_LOCK_DIR"

_POLL_SECONDS = 0.005
_SILENT_SECONDS = 60.0
_GIVES_WAY_SECONDS = 30.0
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_waits = threading.local()


def working_seconds() -> float:
    """A clock that stands still while this thread waits for a card."""
    return time.monotonic() - float(getattr(_waits, "seconds", 0))


class CardLock:
    """Timings go first. Sharers gather meanwhile and then go together, which wastes least time."""

    def __init__(self, cancelled: threading.Event) -> None:
        """Setting `cancelled` ends a wait, with nothing held."""
        self._cancelled = cancelled
        self._held: int | None = None

    def change(self, card: str, mode: str) -> None:
        """Lets go first, so that two holders who both want the card alone cannot deadlock."""
        self.release()
        # Not TMPDIR, which differs from one user or job to the next.
        folder = Path(os.environ.get(FOLDER_VARIABLE) or "/tmp")
        name = "flopsmith-gpu-" + re.sub(r"[^\w-]", "", card, flags=re.ASCII)[:80]
        lock, queue = folder / f"{name}.lock", folder / f"{name}.next"
        try:
            if mode == "shared":
                until = time.monotonic() + _GIVES_WAY_SECONDS
                self._held = self._wait(lock, lambda: _try_to_share(lock, queue, until))
            elif mode == "alone":
                place = self._wait(lock, lambda: _try(queue, fcntl.LOCK_SH))
                try:
                    self._held = self._wait(lock, lambda: _try(lock, fcntl.LOCK_EX))
                finally:
                    _let_go(place)
        except OSError as error:
            raise EnvironmentFault(
                f"The GPU could not be locked: {error}. Set {FOLDER_VARIABLE} to a folder that "
                "every run on this machine can write."
            ) from error

    def release(self) -> None:
        held, self._held = self._held, None
        _let_go(held)

    def _wait(self, lock: Path, attempt: Callable[[], int | None]) -> int | None:
        began, has_spoken = time.monotonic(), False
        while (descriptor := attempt()) is None and not self._cancelled.wait(_POLL_SECONDS):
            if not has_spoken and time.monotonic() > began + _SILENT_SECONDS:
                has_spoken = True
                logging.getLogger(__name__).warning(
                    "Waiting for the GPU, which another verdict holds. `lslocks` shows who has %s.",
                    lock,
                )
        _waits.seconds = getattr(_waits, "seconds", 0) + time.monotonic() - began
        return descriptor


def _try_to_share(lock: Path, queue: Path, gives_way_until: float) -> int | None:
    """At first only while no timing stands in the queue."""
    if time.monotonic() > gives_way_until:
        return _try(lock, fcntl.LOCK_SH)
    nobody_queues = _try(queue, fcntl.LOCK_EX)
    try:
        return None if nobody_queues is None else _try(lock, fcntl.LOCK_SH)
    finally:
        _let_go(nobody_queues)


def _try(path: Path, operation: int) -> int | None:
    """The file is opened anew each time, because a cleaner of /tmp may have removed it."""
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


def _open(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in /tmp, and reading is enough to lock.
    with suppress(FileNotFoundError):
        return os.open(path, _OPEN)
    with suppress(FileExistsError):
        descriptor = os.open(path, _OPEN | os.O_CREAT | os.O_EXCL, 0o644)
        os.fchmod(descriptor, 0o644)  # Whatever the umask.
        return descriptor
    return os.open(path, _OPEN)


def _let_go(descriptor: int | None) -> None:
    if descriptor is not None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.
        os.close(descriptor)
