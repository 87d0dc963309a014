"""What sandboxed code may see (the system, Python and the toolchains), and what runners give up."""

import importlib.util
import json
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from flopsmith.worker.isolation import landlock, limits, linux

PACKAGES = ("torch", "triton", "numpy")
TOOLCHAIN_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH", "HIP_PATH")
SEARCH_PATH_VARIABLES = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "FLOPSMITH_SANDBOX_PATHS")

_SYSTEM = (
    "bin sbin lib lib32 lib64 sys nix/store run/opengl-driver "
    "usr/bin usr/sbin usr/lib* usr/include usr/share usr/*-linux-gnu "
    "usr/local/bin usr/local/lib* usr/local/include usr/local/cuda* usr/local/nvidia "
    "opt/rocm* opt/amdgpu opt/cuda opt/nvidia "
    "etc/alternatives etc/ld.so.* etc/passwd etc/group etc/nsswitch.conf etc/localtime "
    "etc/os-release etc/python3*"
)
_DEVICES = "null zero full random urandom nvidia* kfd dri dxg"
_TOOLS = "cc gcc c++ g++ clang ninja nvcc ncu compute-sanitizer hipcc rocprofv3"
_CODE_FOLDER = Path(__file__).parents[3]
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")


UNCONFINED_VARIABLE = "FLOPSMITH_UNCONFINED"
READABLE_VARIABLE = "FLOPSMITH_READABLE"


def devices() -> list[Path]:
    return _matching("/dev", _DEVICES)


def readable_paths(hidden: Sequence[Path], personal: Sequence[Path] = ()) -> list[Path]:
    """Paths to show, as they are spelled, links and all.

    A folder that holds a `hidden` one is shown without it. One that holds a `personal` one is
    never shown whole merely because a tool or a search path lies in it.
    """
    private = [path.resolve() for path in (*hidden, *personal, Path("/usr/local"), Path("/opt"))]

    def is_broad(folder: Path) -> bool:
        return any(path.is_relative_to(folder.resolve()) for path in private)

    paths = [*_matching("/", _SYSTEM), Path(sys.executable)]
    for prefix in _existing(_prefixes()):
        paths += [prefix / part for part in _PREFIX_PARTS] if is_broad(prefix) else [prefix]
    paths += [path for path in _existing(_library_paths()) if not is_broad(path)]
    secrets = [path.resolve() for path in hidden]
    shown = {part for path in _existing(paths) for part in _without(path, secrets)}
    return sorted({*shown, _CODE_FOLDER})


def _prefixes() -> Iterator[Path]:
    yield from map(Path, (sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix))
    yield from (Path(os.environ.get(name, "")) for name in TOOLCHAIN_VARIABLES)
    for tool in (*_TOOLS.split(), os.environ.get("CC", ""), os.environ.get("CXX", "")):
        if found := shutil.which(tool):
            folder = Path(found).resolve().parent
            yield folder.parent if folder.name == "bin" else folder


def _library_paths() -> Iterator[Path]:
    # Not all of sys.path: PYTHONPATH and editable installs also lead to the user's own projects.
    for folder in _existing(map(Path, sys.path)):
        if any(folder.glob("*.dist-info")):
            yield folder
    for package in PACKAGES:
        if spec := importlib.util.find_spec(package):
            yield from map(Path, spec.submodule_search_locations or ())
    for name in SEARCH_PATH_VARIABLES:
        yield from map(Path, os.environ.get(name, "").split(os.pathsep))
    for listing in _matching("/etc", "ld.so.conf ld.so.conf.d/*.conf"):
        with suppress(OSError):
            yield from map(Path, listing.read_text(errors="replace").splitlines())
    for name, value in os.environ.items():
        if name.startswith("TRITON_") and name.endswith("_PATH"):
            yield Path(value)


def _without(path: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """`path`, or its parts that neither are nor hold a `hidden` folder."""
    real = path.resolve()
    if not any(secret.is_relative_to(real) for secret in hidden):
        yield path
    elif real not in hidden:
        for child in _existing(path.iterdir()):
            if not child.is_symlink():
                yield from _without(child, hidden)


def _matching(folder: str, patterns: str) -> list[Path]:
    return [path for pattern in patterns.split() for path in Path(folder).glob(pattern)]


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.is_absolute() and os.access(path, os.F_OK)]


class Confinement:
    """A runner's limits and Landlock rules. Make it once, in the worker's scratch folder."""

    def __init__(self) -> None:
        self.memory_limit = limits.runner_memory()
        self.is_wanted = UNCONFINED_VARIABLE not in os.environ
        # Under the launcher's Landlock, the folders that a search would go through are closed.
        listed = json.loads(os.environ.get(READABLE_VARIABLE, "[]"))
        self._readable = [*map(Path, listed)] or readable_paths(hidden=[Path.cwd()])

    def enter(self, folder: Path) -> None:
        """Confines this process for good, with `folder` as its home."""
        os.setsid()
        linux.die_with_parent()
        linux.set_dumpable(True)  # The supervisor measures through /proc, and profilers attach.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        _lower(resource.RLIMIT_CORE, 0)
        # The arena is a file too. Twice the limit, so that the supervisor is first to see it.
        _lower(resource.RLIMIT_FSIZE, 2 * max(self.memory_limit, limits.MAX_FILE_BYTES))
        _move_into(folder)
        if self.is_wanted and landlock.abi():
            restrict_files(self._readable, own=[folder, Path("/dev/shm")])


def restrict_files(
    readable: Sequence[Path], own: Sequence[Path], *, write_proc: bool = False
) -> None:
    """Applies Landlock: these paths, the devices and /proc are all that stays within reach."""
    proc = Path("/proc")
    # CUDA names its threads through /proc, and does not start when it cannot.
    write_proc = write_proc or linux.has_gpu_device()
    writable = [*devices(), proc] if write_proc else devices()
    landlock.restrict(read=[*readable, proc], use=writable, own=own)


def can_change_kernel_settings() -> bool:
    """Whether /proc/sys can be written, as it can by root with no capability."""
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
