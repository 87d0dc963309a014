"""What one runner, with all that it starts, may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flopsmith.protocol.errors import UsageError
from flopsmith.worker.isolation import visible

MB = 2**20
GB = 2**30

MAX_PROCESSES = 64
MAX_THREADS = 4096
MAX_OUTPUT_BYTES = 8 * MB
MAX_FILE_BYTES = 2 * GB
MAX_FILES = 100_000

# Without a GPU only small shapes are run, so the greediest honest job is a compiler.
_MAX_MEMORY_WITHOUT_GPU = 6 * GB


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
    return half if visible.has_gpu_device() else min(half, _MAX_MEMORY_WITHOUT_GPU)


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
