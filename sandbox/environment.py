"""What a worker starts with: a Python, a copy of our code, and a few variables but no key."""

import marshal
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path

from flopsmith import files
from flopsmith.protocol.errors import UsageError
from flopsmith.sandbox.interface import Place
from flopsmith.worker.isolation.confinement import SEARCH_PATH_VARIABLES, TOOLCHAIN_VARIABLES

_ROOT = Path(__file__).resolve().parents[1]
_UNCHECKED_BYTECODE = MAGIC_NUMBER + b"\1" + bytes(11)
"""The header of PEP 552 with which Python does not compare bytecode with its source."""
_OLDEST_PYTHON = (3, 11)
_REMEDY = "Give --python the interpreter of an environment with torch, such as .venv/bin/python."

_SETTINGS = re.compile(
    r"FLOPSMITH_MEMORY_MB|(OMP|MKL|OPENBLAS)_NUM_THREADS|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF"
    r"|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|CUDA_MODULE_LOADING|TRITON_DEFAULT_FP_FUSION"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL"
)
# ROCm's workarounds change with each release, so these pass by family. But none does that may
# hold a secret or a path, or that floods the output or makes every launch wait.
_ROCM_SWITCHES = re.compile(
    r"(?!\w*(KEY|TOKEN|SECRET|PASSW|CRED|AUTH|LOG|DUMP|PRINT|LAYER|BLOCKING|SERIALIZE))"
    r"(HSA|HIP|ROC|ROCR|ROCPROFILER|ROCBLAS|HIPBLASLT|MIOPEN|AMDGCN|AMD_DIRECT|DEBUG_(HIP|CLR)"
    r"|GPU_(FORCE|MAX|NUM|ENABLE|PINNED|STAGING|SINGLE|STREAMOPS)|TRITON_HIP|TORCH_(BLAS|ROCM)"
    r"|PYTORCH_(HIP|MIOPEN))_\w+"
)
_SWITCH_VALUE = re.compile(r"[\w.,:;=+-]{0,100}")
_TOOLCHAIN = re.compile(
    r"PATH|CC|CXX|CUDAHOSTCXX|NVCC_CCBIN|HIP_PLATFORM|HIP_(CLANG|DEVICE_LIB)_PATH|TRITON_\w+_PATH|"
    + "|".join((*TOOLCHAIN_VARIABLES, *SEARCH_PATH_VARIABLES))
)


def settings() -> dict[str, str]:
    """The user's variables that reach a worker on any machine. None is a path or a key."""
    switches = variables_matching(_ROCM_SWITCHES).items()
    plain = {name: value for name, value in switches if _SWITCH_VALUE.fullmatch(value)}
    return plain | variables_matching(_SETTINGS)


def reported_variables() -> dict[str, str]:
    """For a bug report: those of the user's variables that bear on a worker, but for PATH."""
    ours = re.compile(rf"(?!PATH$)({_TOOLCHAIN.pattern}|FLOPSMITH_(BASE_IMAGE|IMAGE|LOCK_DIR))")
    return settings() | variables_matching(ours)


def worker_environment(scratch: str, place: Place) -> dict[str, str]:
    return settings() | {
        **place.variables,
        "HOME": scratch,
        "TMPDIR": scratch,
        "USER": "flopsmith",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "PYTHONSAFEPATH": "1",
    }


def python_environment(python: Path, code: Path) -> dict[str, str]:
    """Variables under which `python` finds `code` first, then its packages and the compilers."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return variables_matching(_TOOLCHAIN) | {
        "PATH": os.pathsep.join([*os.get_exec_path(), str(python.parent)]),
        "PYTHONPATH": os.pathsep.join([str(code), *(str(Path(p).absolute()) for p in inherited)]),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local"),
    }


def variables_matching(names: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if names.fullmatch(name)}


def find_interpreter(python: Path | None) -> Path:
    """The absolute path of `--python`. Links are kept: a venv is known by the link's place."""
    if python is None:
        return Path(sys.executable)
    path = files.expanded(python)
    if path.is_dir():
        path = path / "bin" / "python"
    found = shutil.which(path.absolute()) or shutil.which(path)
    if found is None:
        raise UsageError(f"--python {python} is not a program. {_REMEDY}")
    # A shim, such as pyenv's, needs the user's environment to find the real interpreter.
    command = [found, "-c", "import sys; print(*sys.version_info[:2], sys.executable)"]
    printed = b""
    with suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=30
        )
    answer = re.search(r"(?m)^(\d+) (\d+) (.+)\Z", os.fsdecode(printed).strip())
    if answer is None:
        raise UsageError(f"--python {python} does not run as Python. {_REMEDY}")
    if (int(answer[1]), int(answer[2])) < _OLDEST_PYTHON:
        raise UsageError(
            f"--python {python} is Python {answer[1]}.{answer[2]}, and flopsmith needs "
            f"{_OLDEST_PYTHON[0]}.{_OLDEST_PYTHON[1]} or later. {_REMEDY}"
        )
    return Path(answer[3])


@cache
def worker_files() -> dict[str, bytes]:
    """Contents by path, for the folder that goes first on the worker's `sys.path`."""
    paths = _package_files("protocol") | _package_files("worker")
    paths["sitecustomize.py"] = _ROOT / "worker/isolation/sitecustomize.py"
    contents = {name: path.read_bytes() for name, path in paths.items()}
    compiled = dict(_bytecode(name, path) for name, path in paths.items() if path.suffix == ".py")
    return {"flopsmith/__init__.py": b""} | contents | compiled


def node_files() -> dict[str, bytes]:
    """What another machine needs to sandbox a worker."""
    paths = _package_files("sandbox") | {"flopsmith/files.py": Path(files.__file__)}
    return worker_files() | {name: path.read_bytes() for name, path in paths.items()}


def checkout() -> Path | None:
    """The source tree that flopsmith runs from. None for an installed wheel."""
    return _ROOT if (_ROOT / "pyproject.toml").exists() else None


def _package_files(package: str) -> dict[str, Path]:
    return {
        f"flopsmith/{path.relative_to(_ROOT)}": path
        for path in (_ROOT / package).rglob("*")
        if path.parent.name != "__pycache__" and path.is_file()
    }


def _bytecode(name: str, path: Path) -> tuple[str, bytes]:
    """The name and contents of a staged file's bytecode. Another version of Python ignores it."""
    code = SourceFileLoader(name, str(path)).get_code(name)  # Cached, as for any import.
    staged = Path(name).parent / "__pycache__" / Path(cache_from_source(name)).name
    return str(staged), _UNCHECKED_BYTECODE + marshal.dumps(code)
