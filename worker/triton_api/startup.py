"""Sets Triton up in a process: its imports, its precision and its compile cache."""

import functools
import importlib
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from flopsmith.protocol.errors import EnvironmentFault

OLDEST = (3, 6)


_CACHE = "triton"


def warm_up() -> None:
    """Does once, before the runners fork, what each of them would repeat."""
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    if version < OLDEST:
        raise EnvironmentFault(
            f"Triton {triton.__version__} is too old: flopsmith needs {OLDEST[0]}.{OLDEST[1]} or "
            "newer. Upgrade torch, which brings its Triton, or pass --python with another one."
        )
    for module in ("triton.compiler.code_generator", "triton.runtime.interpreter"):
        importlib.import_module(module)
    for tool in ("ptxas", "ptxas_blackwell", "cuobjdump"):
        with suppress(AttributeError, RuntimeError):  # ROCm's Triton may lack them.
            getattr(triton.knobs.nvidia, tool)  # Runs it for its version, and remembers that.


def renew_thread_pool() -> None:
    """Call it after a fork. Otherwise autograd's threads race to do it, and PyTorch aborts."""
    torch.set_num_threads(1)


def set_precision(tf32: bool) -> None:
    """What PyTorch does with fp32 products, and `tl.dot` when the kernel does not say."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    triton.knobs.language.fp32_default = None if tf32 else "ieee"
    if not tf32:
        _honour_allow_tf32()


def _honour_allow_tf32() -> None:
    # Triton lets our default overrule `allow_tf32=True`, which elsewhere does mean TF32.
    real_dot = tl.dot

    @functools.wraps(real_dot)
    def dot(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("allow_tf32") and "input_precision" not in kwargs:
            offered = kwargs["_semantic"].builder.options.allowed_dot_input_precisions
            kwargs |= {"allow_tf32": None, "input_precision": "tf32" if "tf32" in offered else None}
        return real_dot(*args, **kwargs)

    tl.dot = tl.core.dot = dot


def use_cache(folder: Path) -> None:
    triton.knobs.cache.dir = str(folder / _CACHE)
    # Triton hashes its 500 MB library to tell versions apart, and no cache here outlives a worker.
    for module in (triton.runtime.cache, triton.runtime.autotuner):
        module.triton_key = lambda: triton.__version__


def copy_launchers(source: Path, destination: Path) -> None:
    """Spares a new runner the C builds that another has done."""
    for built, copy in _entries(source, destination, "*.so"):
        shutil.copyfile(built, copy)


def copy_cache(source: Path, destination: Path) -> None:
    """Copies launchers and compiled kernels from one runner's folder to another's."""
    # The part of the path that they share may be escaped, as JSON is.
    shared = os.path.commonpath([source, destination])
    old, new = (f"/{one.relative_to(shared)}/{_CACHE}/".encode() for one in (source, destination))
    for built, copy in _entries(source, destination, "*"):
        if built.name.startswith("__grp__"):  # It lists a kernel's files by their absolute paths.
            copy.write_bytes(built.read_bytes().replace(old, new))
        elif not built.name.endswith(".autotune.json"):  # Every rival makes its own choice.
            shutil.copyfile(built, copy)


def _entries(source: Path, destination: Path, pattern: str) -> Iterator[tuple[Path, Path]]:
    for built in source.glob(f"{_CACHE}/*/{pattern}"):
        if built.resolve() == built and built.is_file():
            copy = destination / built.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            yield built, copy
