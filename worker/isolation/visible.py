"""Which of this machine's files sandboxed code may see: the system, Python and the toolchains."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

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
_DEVICES = "null zero full random urandom"
_GPU_DEVICES = "nvidia* kfd dri dxg"
_TOOLS = "cc gcc c++ g++ clang ninja nvcc ncu compute-sanitizer hipcc rocprofv3"
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")


def devices() -> list[Path]:
    return [*_matching("/dev", _DEVICES), *_matching("/dev", _GPU_DEVICES)]


def has_gpu_device() -> bool:
    return bool(_matching("/dev", "nvidiactl kfd dxg"))


def code_folder() -> Path:
    """The folder that holds the `flopsmith` package that is running."""
    return Path(__file__).parents[3]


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
    return sorted({*shown, code_folder()})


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
