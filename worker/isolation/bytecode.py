"""Compiles the bytecode that an installer left out. A worker cannot keep any, as it cannot write.

This runs outside the sandbox, which sees the result read-only: no kernel can plant code there.
"""

import fcntl
import importlib.util
import os
import py_compile
import stat
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from flopsmith.worker.isolation import linux

_PACKAGES = ("torch", "triton", "numpy", "sympy", "mpmath", "networkx", "jinja2", "torchgen")
_NEVER_IMPORTED = (
    "/test",
    "/tests",
    "/testing/_internal",
    "/include",
    "/site-packages",
    "/idlelib",
)


def ensure_bytecode(cache: Path) -> Path | None:
    """Returns a folder that mirrors the installation, if that cannot be written. Quick when done.

    The folder is in `cache`, or where that cannot be written either, in the machine's /tmp.
    """
    last_files = _last_files()
    if all(_is_compiled(source, None) for source in last_files.values()):
        return None
    home = _private_folder([cache, Path(f"/tmp/flopsmith-bytecode-{os.geteuid()}")])
    mirror = home / "files" if home else None
    with ExitStack() as stack:
        with suppress(OSError):  # Without a lock, workers only repeat each other's work.
            if home:
                fcntl.flock(stack.enter_context((home / "lock").open("w")), fcntl.LOCK_EX)
        if not all(_is_compiled(source, mirror) for source in last_files.values()):
            sources = {file for root in last_files for file in _sources(root)}
            _compile_on_all_cores(sorted(sources - {*last_files.values()}), mirror)
            _compile([*last_files.values()], mirror)
    return mirror if mirror and mirror.exists() else None


def _last_files() -> dict[Path, Path]:
    """For each package's folder, the file that is compiled last, and so shows that all are."""
    library = Path(os.__file__).parent
    found = {library: library / "unittest/mock.py"}
    for name in _PACKAGES:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            # A plain `import torch` leaves bytecode too, but not for Dynamo and Inductor.
            last = "_inductor/compile_fx.py" if name == "torch" else "__init__.py"
            found[Path(spec.origin).parent] = Path(spec.origin).parent / last
    return {root: last for root, last in found.items() if last.exists()}


def _sources(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if not f"{folder}/{name}".endswith(_NEVER_IMPORTED)]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _private_folder(candidates: Sequence[Path]) -> Path | None:
    """The first that can be had, and in which no other user can have put anything."""
    for folder in candidates:
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.lstat()
            is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
            if is_ours and not found.st_mode & 0o077 and os.access(folder, os.W_OK):
                return folder
    return None


def _bytecode_files(source: Path, mirror: Path | None) -> tuple[Path, Path]:
    """The one that a worker would read, and the one to write."""
    own = Path(importlib.util.cache_from_source(str(source)))
    mirrored = Path(f"{mirror}{own}") if mirror else own
    if mirrored.exists():
        return mirrored, mirrored
    is_writable = os.access(own.parent if own.parent.exists() else source.parent, os.W_OK)
    return own, own if is_writable else mirrored


def _is_compiled(source: Path, mirror: Path | None) -> bool:
    """By the header of PEP 552, which has either a hash or the source's time and size."""
    with suppress(OSError, struct.error), _bytecode_files(source, mirror)[0].open("rb") as file:
        magic, has_hash, *stamp = struct.unpack("<4sIII", file.read(16))
        current = [int(source.stat().st_mtime) % 2**32, source.stat().st_size]
        return magic == importlib.util.MAGIC_NUMBER and bool(has_hash or stamp == current)
    return False


def _compile_on_all_cores(sources: Sequence[Path], mirror: Path | None) -> None:
    cores = len(os.sched_getaffinity(0))
    for pid in [linux.fork(partial(_compile, sources[n::cores], mirror)) for n in range(cores)]:
        os.waitpid(pid, 0)


def _compile(sources: Sequence[Path], mirror: Path | None) -> None:
    for source in sources:
        if not _is_compiled(source, mirror):
            target = _bytecode_files(source, mirror)[1]
            with (
                suppress(OSError, py_compile.PyCompileError),
                warnings.catch_warnings(action="ignore"),
            ):
                target.parent.mkdir(parents=True, exist_ok=True)
                py_compile.compile(str(source), str(target), doraise=True)
