"""What one runner, with all that it starts, may use, and the meter that measures it."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from flopsmith.protocol.errors import UsageError
from flopsmith.worker.isolation import limits, linux

MB = 2**20
GB = 2**30

MAX_PROCESSES = 64
MAX_THREADS = 4096
MAX_OUTPUT_BYTES = 8 * MB
MAX_FILE_BYTES = 2 * GB
MAX_FILES = 100_000

# Without a GPU only small shapes are run, so the greediest honest job is a compiler.
_MAX_MEMORY_WITHOUT_GPU = 6 * GB


_WALK_INTERVAL_SECONDS = 0.25
_REST_PER_SECOND_WALKED = 100


def runner_memory() -> int:
    """The limit in bytes. Half the machine is left to the referee and the other runners."""
    if setting := os.environ.get("FLOPSMITH_MEMORY_MB"):
        if not setting.isdecimal() or int(setting) == 0:
            raise UsageError(
                f"FLOPSMITH_MEMORY_MB is {setting!r}. Set it to a whole number of megabytes, "
                "such as 4096, or unset it."
            )
        return int(setting) * MB
    half = machine_memory() // 2
    return half if linux.has_gpu_device() else min(half, _MAX_MEMORY_WITHOUT_GPU)


def machine_memory() -> int:
    """Physical memory, or the tightest limit of a control group that this process is in."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # Absent, or "max".
            sizes.append(int(file.read_text()))
    return min(sizes)


def _cgroup_limit_files() -> Iterator[Path]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    yield Path("/sys/fs/cgroup", level, "memory.max")
                elif "memory" in controllers.split(","):
                    yield Path("/sys/fs/cgroup/memory", level, "memory.limit_in_bytes")


class Meter:
    """Measures a runner's processes and folder against the limits."""

    def __init__(self, folder: Path, memory_limit: int) -> None:
        self._folder = folder
        self._memory_limit = memory_limit
        self._unnamed_file_bytes = 0
        self._next_walk = 0.0

    def breach(self, pids: Collection[int]) -> str | None:
        """A phrase for the first limit that is passed."""
        if len(pids) > limits.MAX_PROCESSES:
            return f"started more than {limits.MAX_PROCESSES} processes"
        statuses = {pid: _counters(pid, "status") for pid in pids}
        if sum(status.get(b"Threads", 0) for status in statuses.values()) > limits.MAX_THREADS:
            return f"started more than {limits.MAX_THREADS} threads"
        if (started := time.monotonic()) >= self._next_walk:
            self._unnamed_file_bytes = _unnamed_file_bytes(pids)
            if excess := _folder_breach(self._folder):
                return excess
            rest = (time.monotonic() - started) * _REST_PER_SECOND_WALKED
            self._next_walk = started + min(max(rest, _WALK_INTERVAL_SECONDS), 5.0)
        # Resident sizes are free to read but count a page once for each process that shares it.
        resident = {pid: _resident(status) for pid, status in statuses.items()}
        if self._is_over(resident.values()) and self._is_over(
            [_fair_share(pid) or resident[pid] for pid in pids]
        ):
            limit = self._memory_limit
            size = f"{limit / GB:.1f} GB" if limit >= GB else f"{limit // MB} MB"
            return f"used more than {size} of memory"
        return None

    def _is_over(self, usages: Collection[tuple[int, int]]) -> bool:
        # The arena is both mapped and an unnamed file, and must count once.
        shared = max(sum(shared for _, shared in usages), self._unnamed_file_bytes)
        return sum(anonymous for anonymous, _ in usages) + shared > self._memory_limit


def _resident(status: dict[bytes, int]) -> tuple[int, int]:
    """Its anonymous and its shared bytes."""
    anonymous = status.get(b"RssAnon", 0) + status.get(b"VmSwap", 0)
    return anonymous * 1024, status.get(b"RssShmem", 0) * 1024


def _fair_share(pid: int) -> tuple[int, int] | None:
    """As `_resident`, with each shared page divided among its users."""
    rollup = _counters(pid, "smaps_rollup")
    if b"Pss_Anon" not in rollup:
        return None
    return (rollup[b"Pss_Anon"] + rollup[b"SwapPss"]) * 1024, rollup[b"Pss_Shmem"] * 1024


def _counters(pid: int, file: str) -> dict[bytes, int]:
    try:
        lines = Path(f"/proc/{pid}/{file}").read_bytes().split(b"\n")
    except OSError:
        return {}
    rows = (
        line.split()
        for line in lines
        if line.startswith((b"Rss", b"Pss", b"Threads")) or b"Swap" in line
    )
    return {row[0].rstrip(b":"): int(row[1]) for row in rows if row[1].isdigit()}


def _unnamed_file_bytes(pids: Collection[int]) -> int:
    """Memory files and deleted files, which no folder lists and no mapping need show."""
    blocks = {}
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    if (file := descriptor.stat()).st_nlink == 0:
                        blocks[file.st_dev, file.st_ino] = file.st_blocks
    return sum(blocks.values()) * 512


def _folder_breach(folder: Path) -> str | None:
    size = count = 0
    pending = [str(folder)]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    count += 1
                    if count > limits.MAX_FILES:
                        return f"made more than {limits.MAX_FILES} files"
                    with suppress(FileNotFoundError):
                        size += entry.stat(follow_symlinks=False).st_blocks * 512
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return "made a folder whose size cannot be measured"
    if size > limits.MAX_FILE_BYTES:
        return f"wrote more than {limits.MAX_FILE_BYTES // GB} GB of files"
    return None
