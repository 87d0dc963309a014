"""The table of formats. A task is read as text here, and only ever run inside a sandbox."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from flopsmith.files import expanded, read_text
from flopsmith.formats import (
    function,
    gpu_mode,
    kernelbench,
    sol_execbench,
    task_folder,
    tritonbench,
)
from flopsmith.formats.task import Format, Shape, TaskLocation, TaskSources, mode_in
from flopsmith.formats.task_folder import BUILT_IN
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.objective import Goal, Mode
from flopsmith.protocol.recording import MODE_NAME, ImportJob
from flopsmith.pysource.protected import require_paired_markers

FORMATS = (
    *(gpu_mode.FORMAT, sol_execbench.FORMAT, task_folder.FORMAT),
    *(function.FORMAT, kernelbench.FORMAT, tritonbench.FORMAT),
)
"""The first that detects a task reads it."""


def format_of(task: TaskSources) -> Format:
    name = task.origin.format if task.origin else task_folder.FORMAT.name
    for format in FORMATS:
        if format.name == name:
            return format
    raise UsageError(f"The task {task.name} has the format {name!r}, which this flopsmith lacks.")


def built_in_tasks(suite: Mode | None = None) -> list[str]:
    """All of them, or those of one mode."""
    paths = sorted(BUILT_IN.glob("*/task.py"), key=lambda path: path.parent.name)
    return [
        path.parent.name for path in paths if suite is None or mode_in(read_text(path)) == suite
    ]


def read_task(
    task: str | Path,
    example: Path | None = None,
    shapes: Sequence[Shape] = (),
    mode: Mode | None = None,
    max_memory: float | None = None,
    objective: Goal | None = None,
) -> TaskSources:
    """If the result is `pending`, the judge that is made for it writes its task.py."""
    try:
        sources = _read(TaskLocation(*_located(str(task)), example))
        twin = BUILT_IN / f"{sources.name}_training"
        if mode == "training" and sources.origin is None and twin.is_dir():
            sources = _read(TaskLocation(twin, None, example))
    except OSError as error:
        raise UsageError(f"{error.filename or task} cannot be read: {error.strerror}.") from error
    require_paired_markers(sources.start, sources.origin.path if sources.origin else sources.name)
    return timed_at(sources, shapes, mode, max_memory, objective)


def read_kernel(task: TaskSources, kernel: str | Path) -> str:
    """A kernel for the task, given as a path or as source of several lines."""
    is_source = isinstance(kernel, str) and "\n" in kernel
    return task.as_kernel(str(kernel) if is_source else read_text(expanded(kernel)))


def timed_at(
    sources: TaskSources,
    shapes: Sequence[Shape],
    mode: Mode | None = None,
    max_memory: float | None = None,
    objective: Goal | None = None,
) -> TaskSources:
    """The task, with `--shape`, `--mode`, `--max-memory` and `--objective` in place of its own."""
    sources.objective = objective or sources.objective
    sources.max_memory = max_memory or sources.max_memory
    if mode and "task.py" in sources.files:
        if mode != sources.mode:
            sources.files["task.py"] += f'\n\n{MODE_NAME} = "{mode}"\n'
    elif mode and sources.pending:
        sources.pending = replace(sources.pending, mode=mode)
    if shapes:
        job = sources.pending or ImportJob("task_folder", "task.py")
        sources.pending = replace(job, shapes=list(shapes))
    return sources


def _read(given: TaskLocation) -> TaskSources:
    for format in FORMATS:
        if format.detect(given):
            return format.read(given)
    raise UsageError(
        f"{given.path} is not a task: it has no `Model` and `get_inputs`, as a KernelBench file "
        "has, and no tests below a line of `#`, as a TritonBench file has. For your own code, give "
        f"--task {given.path.name}:FUNCTION --example SCRIPT."
    )


def _located(task: str) -> tuple[Path, str | None]:
    """The file or folder that `--task` names, and the function, if it names one."""
    if task in built_in_tasks() and not (Path(task) / "task.py").is_file():
        return BUILT_IN / task, None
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
    guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(task, known, 1))
    raise UsageError(
        f"Unknown task {task!r}.{guess} Give the path of a task folder or file, FILE.py:FUNCTION, "
        f"or one of: {', '.join(known)}."
    )


def _installed(module: str) -> Path | None:
    """The module's file, found without importing the packages above it."""
    spec, folders = None, None
    with suppress(KeyError, ValueError):
        for part in module.split("."):
            if (spec := PathFinder.find_spec(part, folders)) is None:
                return None
            folders = list(spec.submodule_search_locations or [])
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
