"""Triton's cache of compiled code. Each runner has its own, in its folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import triton

_CACHE = "triton"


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
    """The compiled kernels too."""
    old, new = _name_in_a_path(source), _name_in_a_path(destination)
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


def _name_in_a_path(folder: Path) -> bytes:
    """Runners' folders lie side by side. The rest of the path may be escaped, as JSON is."""
    return f"/{folder.name}/{_CACHE}/".encode()
