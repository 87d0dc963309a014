"""A task folder: task.py and kernel.py."""

import re
from pathlib import Path

from flopsmith.files import read_text
from flopsmith.formats.task import Format, Origin, TaskLocation, TaskSources
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import region_in
from flopsmith.protocol.recording import CALLS_FILE, DATA_FILE, VALUES_FILE

BUILT_IN = Path(__file__).parent.parent / "tasks"
MAX_TASK_FILES = 32
_MAX_DATA_BYTES = 16 * 2**20
_REQUIRED = ("task.py", "kernel.py")
_ORIGINAL = re.compile(r"^reference\s*=\s*[\"']([\w .-]+\.py)[\"']", re.MULTILINE)
_SUBMISSION = re.compile(r"^SUBMISSION\s*=\s*[\"'](gpu_mode|sol_execbench)[\"']", re.MULTILINE)
"""A folder that was made from a leaderboard's problem is still exported as its submission."""


def _detect(given: TaskLocation) -> bool:
    """A folder, or one of the two files of a task folder."""
    path = given.path
    is_part = path.name in _REQUIRED and all(path.with_name(name).is_file() for name in _REQUIRED)
    return path.is_dir() or (is_part and not (given.function or given.example))


def _read(given: TaskLocation) -> TaskSources:
    if given.example:
        raise UsageError("--example goes with --task FILE.py:FUNCTION, and this is a folder.")
    folder = given.path if given.path.is_dir() else given.path.parent
    for name in _REQUIRED:
        if not (folder / name).is_file():
            raise UsageError(
                f"{folder} has no {name}. A task is a folder with task.py (reference, "
                "make_inputs, BENCH, CHECK) and kernel.py (run)."
            )
    start, files = read_text(folder / "kernel.py"), _with_imports(folder)
    original = _ORIGINAL.search(files["task.py"])
    if original or region_in(files["task.py"]):
        for path in sorted(folder.glob("project/**/*.py")):
            files[str(path.relative_to(folder))] = read_text(path)
    if original:
        files[original[1]] = read_text(folder / original[1])
        for name in (VALUES_FILE, DATA_FILE, CALLS_FILE):
            if (folder / name).exists():
                files[name] = read_text(folder / name, _MAX_DATA_BYTES)
    format = named[1] if (named := _SUBMISSION.search(files["task.py"])) else FORMAT.name
    origin = None if folder.parent == BUILT_IN else Origin.of(format, folder / "kernel.py")
    return TaskSources(name=folder.resolve().name, files=files, start=start, origin=origin)


def _with_imports(folder: Path) -> dict[str, str]:
    """task.py, and the files beside it that it imports."""
    siblings = {path.stem: path for path in folder.glob("*.py") if path.is_file()}
    files: dict[str, str] = {}
    wanted = {"task"}
    while wanted:
        path = siblings.pop(wanted.pop())
        files[path.name] = read_text(path)
        imports = re.findall(r"^\s*(?:from|import)\s.*", files[path.name], re.MULTILINE)
        wanted |= siblings.keys() & set(re.findall(r"\w+", " ".join(imports)))
        if len(files) - 1 > MAX_TASK_FILES:
            raise UsageError(f"task.py imports over {MAX_TASK_FILES} files from its folder.")
    return files


FORMAT = Format("folder", _detect, _read)
