"""The few Linux calls that the standard library lacks, and chores that follow a fork."""

import ctypes
import fcntl
import functools
import os
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_SET_PDEATHSIG = 1
_SET_DUMPABLE = 4
_SET_CHILD_SUBREAPER = 36
_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK = 1033, 1, 2


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Call into libc. Raises `OSError` as the `os` module would."""
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = getattr(_libc(), function)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")
    return result


def set_dumpable(dumpable: bool) -> None:
    """While this is off, the same user cannot read our memory, environment or descriptors."""
    call("prctl", _SET_DUMPABLE, int(dumpable), 0, 0, 0)


def adopt_orphans() -> None:
    call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Only for a parent with one thread: the kernel watches the thread that forked."""
    call("prctl", _SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def drop_privileges() -> None:
    """Give up every capability, for good: not even root regains one through `exec`."""
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def memory_file_that_only_grows(name: bytes) -> int:
    """conda's Python is built for an old libc, and lacks `os.memfd_create` and the seals."""
    descriptor = call("memfd_create", name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_SEAL)
    return descriptor


def close_all_but(*kept: int) -> None:
    for entry in list(Path("/proc/self/fd").iterdir()):
        if int(entry.name) not in (0, 1, 2, *kept):
            with suppress(OSError):  # The listing names its own descriptor, closed by now.
                os.close(int(entry.name))


def silence(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor)
    os.close(null)


def watch_children() -> int:
    """A descriptor that has bytes to read whenever a child has ended or stopped."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader


def fork(job: Callable[[], int | None]) -> int:
    """Run `job` in a child that exits with its result and never returns to the caller's code."""
    _flush()
    pid = os.fork()
    if pid == 0:
        _finish(job)
    return pid


def exit_code(wait_status: int) -> int:
    """As a shell reports it: 128 plus the number of a fatal signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def wait_for(pid: int) -> int:
    """The exit code of one child. Orphans that end before it are reaped."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return exit_code(status)


def _finish(job: Callable[[], int | None]) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        code = job() or 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code & 0xFF)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
