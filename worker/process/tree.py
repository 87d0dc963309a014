"""The descendants of this process. It must adopt orphans, or they could leave the tree."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# A process stuck in a GPU driver outlives SIGKILL until the driver lets go.
_PATIENCE_SECONDS = 15.0


class Descendants:
    """Cheap to ask often: a process is looked at once, since it cannot change sides."""

    def __init__(self) -> None:
        # The inode tells a process from an earlier one with the same id.
        self._is_ours: dict[tuple[int, int], bool] = {}

    def pids(self) -> set[int]:
        with os.scandir("/proc") as entries:
            present = [(int(e.name), e.inode()) for e in entries if e.name.isdigit()]
        sides = {key[0]: self._is_ours[key] for key in present if key in self._is_ours}
        sides |= {0: False, os.getpid(): True}
        parents = {pid: parent_of(pid) for pid, _ in present if pid not in sides}
        while settled := {pid: sides[up] for pid, up in parents.items() if up in sides}:
            sides |= settled
            parents = {pid: up for pid, up in parents.items() if pid not in settled}
        self._is_ours = {key: sides[key[0]] for key in present if key[0] in sides}
        return {pid for pid, is_ours in sides.items() if is_ours} - {os.getpid()}

    def kill(self) -> None:
        """Kill and reap them all."""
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
