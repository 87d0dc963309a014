"""What every Python in a sandbox does first, be it a worker or a compiler's helper.

A copy lies at the top of the worker's code, where Python finds it by this name.
"""

import errno
import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

BYTECODE_VARIABLE = "FLOPSMITH_BYTECODE"


def _across_folders(real: Callable[..., None], removes_source: bool) -> Callable[..., None]:
    """`real`, by way of a copy where it is refused.

    Version 1 of Landlock (Linux 5.13 to 5.18) refuses every rename or link from one folder to
    another, and Triton's cache is written in that way. The last step is still atomic.
    """

    @functools.wraps(real)
    def call(src: Any, dst: Any, **options: Any) -> None:
        try:
            return real(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        source, target = (
            _path(src, options.get("src_dir_fd")),
            _path(dst, options.get("dst_dir_fd")),
        )
        draft = target.with_name(f".{os.urandom(8).hex()}")
        try:
            if removes_source and source.is_dir() and not source.is_symlink():
                shutil.copytree(source, draft, symlinks=True)
            else:
                shutil.copy2(source, draft, follow_symlinks=False)
            real(draft, target)
        finally:
            _remove(draft)
        if removes_source:
            _remove(source)
        return None

    return call


def _path(name: Any, folder: int | None) -> Path:
    return Path("." if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(name))


def _remove(path: Path) -> None:
    with suppress(IsADirectoryError):
        return path.unlink(missing_ok=True)
    return shutil.rmtree(path)


def _read_bytecode_from(mirror: str) -> None:
    # PYTHONPYCACHEPREFIX would hide the bytecode that other packages do have.
    real = SourceFileLoader.get_data

    def get_data(self: Any, path: str) -> bytes:
        is_mirrored = str(path).endswith(".pyc") and os.access(f"{mirror}{path}", os.R_OK)
        return real(self, f"{mirror}{path}" if is_mirrored else path)

    SourceFileLoader.get_data = get_data  # type: ignore[method-assign]


def _run_the_environments_own() -> None:
    """Runs the `sitecustomize` that this one hides, if there is one."""
    later = sys.path[sys.path.index(str(Path(__file__).parent)) + 1 :]
    if (spec := PathFinder.find_spec(__name__, later)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    vars(os).update(
        rename=_across_folders(os.rename, removes_source=True),
        replace=_across_folders(os.replace, removes_source=True),
        link=_across_folders(os.link, removes_source=False),
    )
    if BYTECODE_VARIABLE in os.environ:
        _read_bytecode_from(os.environ[BYTECODE_VARIABLE])
    _run_the_environments_own()
