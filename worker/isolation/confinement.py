"""What a runner gives up before it meets a candidate."""

import json
import os
import resource
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flopsmith.worker.isolation import landlock, limits, linux, visible

UNCONFINED_VARIABLE = "FLOPSMITH_UNCONFINED"
READABLE_VARIABLE = "FLOPSMITH_READABLE"


class Confinement:
    """Worked out once, in the worker's scratch folder, and entered by every runner."""

    def __init__(self) -> None:
        self.memory_limit = limits.runner_memory()
        self.is_wanted = UNCONFINED_VARIABLE not in os.environ
        # Under the launcher's Landlock, the folders that a search would go through are closed.
        listed = json.loads(os.environ.get(READABLE_VARIABLE, "[]"))
        self._readable = [*map(Path, listed)] or visible.readable_paths(hidden=[Path.cwd()])

    def enter(self, folder: Path) -> None:
        os.setsid()
        linux.die_with_parent()
        linux.set_dumpable(True)  # The keeper measures through /proc, and profilers attach.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        _lower(resource.RLIMIT_CORE, 0)
        # The arena is a file too. Twice the limit, so that the keeper is first and names it.
        _lower(resource.RLIMIT_FSIZE, 2 * max(self.memory_limit, limits.MAX_FILE_BYTES))
        _move_into(folder)
        if self.is_wanted and landlock.abi():
            restrict_files(self._readable, own=[folder, Path("/dev/shm")])


def restrict_files(
    readable: Sequence[Path], own: Sequence[Path], *, write_proc: bool = False
) -> None:
    proc = Path("/proc")
    # CUDA names its threads through /proc, and does not start when it cannot.
    write_proc = write_proc or visible.has_gpu_device()
    writable = [*visible.devices(), proc] if write_proc else visible.devices()
    landlock.restrict(read=[*readable, proc], use=writable, own=own)


def can_change_kernel_settings() -> bool:
    """Root can by ownership alone, unless they are mounted read-only."""
    return os.access("/proc/sys/kernel/core_pattern", os.W_OK)


def _lower(kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _move_into(folder: Path) -> None:
    os.chdir(folder)
    # Triton and Inductor chose their caches when they were imported, before the fork.
    os.environ.update(
        HOME=str(folder),
        TMPDIR=str(folder),
        TRITON_HOME=str(folder),
        TORCHINDUCTOR_CACHE_DIR=str(folder / ".inductor"),
    )
    os.environ.pop("TRITON_CACHE_DIR", None)
    tempfile.tempdir = None
