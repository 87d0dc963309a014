"""A lock on one GPU, for all threads, processes and users of a machine.

It is a pair of `flock`s, which the kernel releases however their holder ends.
"""

import fcntl
import logging
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from flopsmith.worker.errors import EnvironmentFault

FOLDER_VARIABLE = "FLOPSMITH_LOCK_DIR"

_POLL_SECONDS = 0.005
_SILENT_SECONDS = 60.0
_OPERATIONS = {"shared": fcntl.LOCK_SH, "alone": fcntl.LOCK_EX}
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class CardLock:
    def __init__(self, cancelled: threading.Event) -> None:
        """Setting `cancelled` ends a wait, with nothing held."""
        self._cancelled = cancelled
        self._held: int | None = None

    def change(self, card: str, mode: str) -> None:
        """Lets go first, so that two holders who both want the card alone cannot deadlock."""
        self.release()
        if mode not in _OPERATIONS:
            return
        # Not TMPDIR, which differs from one user or job to the next.
        folder = Path(os.environ.get(FOLDER_VARIABLE) or "/tmp")
        name = "flopsmith-gpu-" + re.sub(r"[^\w-]", "", card, flags=re.ASCII)[:80]
        try:
            # The next in line bars the door, or a stream of sharers would starve a timing.
            door = self._take(folder / f"{name}.next", fcntl.LOCK_EX)
            try:
                self._held = self._take(folder / f"{name}.lock", _OPERATIONS[mode])
            finally:
                _let_go(door)
        except OSError as error:
            raise EnvironmentFault(
                f"The GPU could not be locked: {error}. Set {FOLDER_VARIABLE} to a folder that "
                "every run on this machine can write."
            ) from error

    def release(self) -> None:
        held, self._held = self._held, None
        _let_go(held)

    def _take(self, path: Path, operation: int) -> int | None:
        speak_at = time.monotonic() + _SILENT_SECONDS
        while (descriptor := _try(path, operation)) is None:
            if self._cancelled.wait(_POLL_SECONDS):
                return None
            if time.monotonic() > speak_at:
                speak_at = float("inf")
                logging.getLogger(__name__).warning(
                    "Waiting for the GPU, which another verdict holds. `lslocks` shows who has %s.",
                    path.with_suffix(".lock"),
                )
        return descriptor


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
