"""A lock on one GPU, for all threads, processes and users of a machine.

It is a pair of `flock`s, which the kernel releases however their holder ends. Whoever waits for the
lock holds the gate: all sharers together, or one timing. So shared work and timings take turns.
"""

import fcntl
import logging
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.machine import LeaseRequest

FOLDER_VARIABLE = "FLOPSMITH_LOCK_DIR"

_POLL_SECONDS = {fcntl.LOCK_SH: 0.002, fcntl.LOCK_EX: 0.008}
"""Sharers look more often, and so get through the gate between any two timings."""
_STUCK_SECONDS = 60.0
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_waits = threading.local()
_last_signs_of_life: dict[Path, int] = {}
"""Of the locks whose holder was found stuck, as when its command is suspended."""


def working_seconds() -> float:
    """A clock that stands still while this thread waits for a GPU."""
    return time.monotonic() - float(getattr(_waits, "seconds", 0))


class GpuLock:
    def __init__(self, cancelled: threading.Event) -> None:
        """Setting `cancelled` ends a wait, with nothing held."""
        self._cancelled = cancelled
        self._held: int | None = None
        self._is_shared = False
        self._lock = self._gate = self._pulse = Path()

    def grant(self, request: LeaseRequest) -> bool:
        """Waits for what is asked. False if a sharer has to give way."""
        try:
            if request.wants == "to_keep":
                self.release_if_awaited()
                self._show_life()
                return self._held is not None or not self._is_shared
            # First, so that two holders who both want the GPU alone cannot deadlock.
            self.release()
            self._is_shared = request.wants == "shared"
            if request.wants != "none":
                self._acquire(request.gpu, fcntl.LOCK_SH if self._is_shared else fcntl.LOCK_EX)
            return True
        except OSError as error:
            raise EnvironmentFault(
                f"The GPU could not be locked: {error}. Set {FOLDER_VARIABLE} to a folder that "
                "every run on this machine can write."
            ) from error

    def release_if_awaited(self) -> None:
        """Ends a share if a timing waits."""
        if self._is_shared and self._held is not None:
            gate = _try(self._gate, fcntl.LOCK_SH)
            if gate is None:
                self.release()
            _let_go(gate)

    def release(self) -> None:
        held, self._held = self._held, None
        _let_go(held)

    def _acquire(self, gpu: str, operation: int) -> None:
        # Not TMPDIR, which differs from one user or job to the next.
        folder = Path(os.environ.get(FOLDER_VARIABLE) or "/tmp")
        name = "flopsmith-gpu-" + re.sub(r"[^\w-]", "", gpu, flags=re.ASCII)[:80]
        self._lock, self._gate, self._pulse = (
            folder / f"{name}.{suffix}" for suffix in ("lock", "next", "pulse")
        )
        began = time.monotonic()
        gate = self._wait(self._gate, operation)
        try:
            self._held = self._wait(self._lock, operation)
        finally:
            _let_go(gate)
        _waits.seconds = getattr(_waits, "seconds", 0) + time.monotonic() - began
        self._show_life()

    def _wait(self, path: Path, operation: int) -> int | None:
        """None if the wait is cancelled, or whoever holds the lock has stopped working."""
        pulse, since = None, 0.0
        while (descriptor := _try(path, operation)) is None:
            if (latest := self._last_sign_of_life()) != pulse:
                pulse, since = latest, time.monotonic()
            if _last_signs_of_life.get(self._lock) == pulse:
                return None
            if time.monotonic() > since + _STUCK_SECONDS:
                _last_signs_of_life[self._lock] = latest
                logging.getLogger(__name__).warning(
                    "Going on without the GPU's lock: its holder has done nothing for %g s. "
                    "`lslocks` shows who has %s.",
                    *(_STUCK_SECONDS, self._lock),
                )
            if self._cancelled.wait(_POLL_SECONDS[operation]):
                return None
        return descriptor

    def _show_life(self) -> None:
        if self._held is not None:
            descriptor = _open(self._pulse)
            with suppress(OSError):
                os.utime(descriptor)
            os.close(descriptor)

    def _last_sign_of_life(self) -> int:
        with suppress(OSError):
            return self._pulse.lstat().st_mtime_ns
        return 0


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
        # Whatever the umask. To set a file's time, another user must be allowed to write it.
        os.fchmod(descriptor, 0o666 if path.suffix == ".pulse" else 0o644)
        return descriptor
    return os.open(path, _OPEN)


def _let_go(descriptor: int | None) -> None:
    if descriptor is not None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.
        os.close(descriptor)
