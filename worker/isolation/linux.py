"""The Linux calls that the standard library lacks, and the handling of forked processes."""

import ctypes
import fcntl
import functools
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from flopsmith.protocol.channel import Channel

_KEPT_BYTES = 8192

# A process stuck in a GPU driver outlives SIGKILL until the driver lets go.
_PATIENCE_SECONDS = 15.0
_MOST_PIDS_TRACED = 64

_SET_PDEATHSIG = 1
_SET_DUMPABLE = 4
_SET_CHILD_SUBREAPER = 36
_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK = 1033, 1, 2


def connect() -> Channel:
    """The channel that arrives as stdin, moved out of the reach of stray code. Call it once."""
    connection = socket.socket(fileno=os.dup(0))
    silence(0)
    return Channel(connection)


def has_gpu_device() -> bool:
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def remove_tree(folder: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # These cope with locked folders and with any depth, and follow no link inside the tree.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, "--", folder], capture_output=True, check=False)


class Tail:
    """The last few kilobytes of a stream."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._kept = b""

    def add(self, chunk: bytes) -> None:
        self.total_bytes += len(chunk)
        self._kept = (self._kept + chunk)[-_KEPT_BYTES:]

    def text(self) -> str:
        return self._kept.decode(errors="replace")


class Descendants:
    """This process's descendants. Each process is looked at once, as none can change sides."""

    def __init__(self) -> None:
        # The inode tells a process from an earlier one with the same id.
        self._is_ours: dict[tuple[int, int], bool] = {}
        self._pids: set[int] = set()
        self._newest = 0

    def recent_pids(self) -> set[int]:
        """As `pids`, but some may have ended. It lists /proc only if one of them has forked."""
        known, newest = self._pids | {os.getpid()}, _newest_pid()
        since = range(self._newest + 1, newest + 1)
        is_traceable = 0 < self._newest <= newest and len(since) <= _MOST_PIDS_TRACED
        if not is_traceable or any(parent_of(pid) in known for pid in since):
            return self.pids()
        self._newest = newest
        return self._pids

    def pids(self) -> set[int]:
        self._newest = _newest_pid()
        with os.scandir("/proc") as entries:
            present = [
                (int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()
            ]
        sides = {key[0]: self._is_ours[key] for key in present if key in self._is_ours}
        sides |= {0: False, os.getpid(): True}
        parents = {pid: parent_of(pid) for pid, _ in present if pid not in sides}
        while settled := {pid: sides[up] for pid, up in parents.items() if up in sides}:
            sides |= settled
            parents = {pid: up for pid, up in parents.items() if pid not in settled}
        self._is_ours = {key: sides[key[0]] for key in present if key[0] in sides}
        self._pids = {pid for pid, is_ours in sides.items() if is_ours} - {os.getpid()}
        return self._pids

    def kill(self) -> None:
        """Kills and reaps them all."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(ChildProcessError):  # No child is left, and so no descendant.
            while time.monotonic() < deadline:
                send(signal.SIGKILL, self.pids())
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
                time.sleep(0.001)


def send(number: signal.Signals, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def parent_of(pid: int) -> int:
    """-1 for a process that is gone."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return -1


def _newest_pid() -> int:
    """The id that was last given to a process or thread. 0 where the kernel does not say."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/loadavg").read_bytes().split()[4])
    return 0


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Calls into libc. Raises `OSError` as the `os` module would."""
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
    """Gives up every capability, for good: not even root regains one through `exec`."""
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def memory_file_that_only_grows(name: bytes) -> int:
    # conda's Python is built for an old libc, and lacks `os.memfd_create` and the seals.
    descriptor = call("memfd_create", name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_SEAL)
    return descriptor


def close_all_but(*kept: int) -> None:
    for entry in list(Path("/proc/self/fd").iterdir()):
        if int(entry.name) not in (0, 1, 2, *kept):
            with suppress(OSError):  # The listing names its own descriptor, closed by now.
                os.close(int(entry.name))


def silence(descriptor: int) -> None:
    """Points it at /dev/null."""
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
    """Runs `job` in a child that exits with its result and never returns to the caller's code."""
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
