"""Recognises a task's format, and reads it as text. It is only ever run inside a sandbox."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from flopsmith.files import MAX_SOURCE_BYTES, expanded, read_text
from flopsmith.formats.folder import read_folder
from flopsmith.formats.function import read_function
from flopsmith.formats.imports import parsed
from flopsmith.formats.kernelbench import read_kernelbench
from flopsmith.formats.task import Shape, TaskSources
from flopsmith.formats.tritonbench import read_tritonbench
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import ImportJob
from flopsmith.pysource.protected import require_paired_markers

__all__ = [
    "MAX_SOURCE_BYTES",
    "TaskSources",
    "built_in_tasks",
    "read_task",
    "read_text",
    "timed_at",
]

_BUILT_IN = Path(__file__).parent.parent / "tasks"
_FILE_READERS = (read_kernelbench, read_tritonbench)


def built_in_tasks() -> list[str]:
    return sorted(path.parent.name for path in _BUILT_IN.glob("*/task.py"))


def read_task(
    task: str | Path, example: Path | None = None, shapes: Sequence[Shape] = ()
) -> TaskSources:
    """What is `pending` in the result, a judge completes when it is made."""
    try:
        sources = _read(str(task), example)
    except OSError as error:
        raise UsageError(f"{error.filename or task} cannot be read: {error.strerror}.") from error
    require_paired_markers(sources.start, sources.origin.path if sources.origin else sources.name)
    return timed_at(sources, shapes)


def timed_at(sources: TaskSources, shapes: Sequence[Shape]) -> TaskSources:
    if shapes:
        job = sources.pending or ImportJob(format="folder", name="task.py")
        sources.pending = replace(job, shapes=list(shapes))
    return sources


def _read(task: str, example: Path | None) -> TaskSources:
    path, function = _located(task)
    if path.is_file() and not (function or example) and _is_part_of_a_folder(path):
        path = path.parent
    if path.is_dir():
        if example:
            raise UsageError("--example goes with --task FILE.py:FUNCTION, and this is a folder.")
        return read_folder(path, is_built_in=path.parent == _BUILT_IN)
    text = read_text(path)
    parsed(path, text)
    if function or example:
        return read_function(path, text, function, example)
    for reader in _FILE_READERS:
        if sources := reader(path, text):
            return sources
    raise UsageError(
        f"{path} is not a task: it has no `Model` and `get_inputs`, as a KernelBench file has, "
        "and no tests below a line of `#`, as a TritonBench file has. For your own code, give "
        f"--task {path.name}:FUNCTION --example SCRIPT."
    )


def _located(task: str) -> tuple[Path, str | None]:
    if task in built_in_tasks() and not (Path(task) / "task.py").is_file():
        return _BUILT_IN / task, None
    if task and expanded(task).exists():
        return expanded(task), None
    if named := re.fullmatch(r"(.+?)::?([^\W\d][\w.]*)", task):
        path = expanded(named[1])
        if found := path if path.is_file() else _installed(named[1]):
            return found, named[2]
        raise UsageError(
            f"There is no file {named[1]}, and no such module is installed beside flopsmith. "
            "For a module of another Python, give its file's path."
        )
    known = built_in_tasks()
    guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(task, known, 1))
    raise UsageError(
        f"Unknown task {task!r}.{guess} Give the path of a task folder or file, FILE.py:FUNCTION, "
        f"or one of: {', '.join(known)}."
    )


def _is_part_of_a_folder(path: Path) -> bool:
    names = ("task.py", "kernel.py")
    return path.name in names and all(path.with_name(each).is_file() for each in names)


def _installed(module: str) -> Path | None:
    """Found without importing the packages above it."""
    spec, folders = None, None
    with suppress(KeyError, ValueError):
        for part in module.split("."):
            if (spec := PathFinder.find_spec(part, folders)) is None:
                return None
            folders = list(spec.submodule_search_locations or [])
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
