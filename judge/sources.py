"""Reads tasks and kernels from disk, as text. They are only ever run inside a sandbox."""

import codecs
import difflib
import re
from pathlib import Path

from pydantic import BaseModel

from flopsmith.judge.origin import Origin
from flopsmith.worker.errors import UsageError

MAX_SOURCE_BYTES = 256 * 1024
MAX_TASK_FILES = 32

_BUILT_IN = Path(__file__).parent.parent / "tasks"
_COOKIE = re.compile(rb"\A((?:[ \t]*(?:#.*)?\r?\n)??[ \t]*#.*?coding[:=][ \t]*)([-\w.]+)")


class TaskSources(BaseModel):
    name: str
    files: dict[str, str]
    """`task.py`, and the files beside it that it imports."""
    start: str
    origin: Origin | None = None
    """None for a built-in task."""


def built_in_tasks() -> list[str]:
    return sorted(path.parent.name for path in _BUILT_IN.glob("*/task.py"))


def read_task(task: str | Path) -> TaskSources:
    folder = _find(str(task))
    for name in ("task.py", "kernel.py"):
        if not (folder / name).is_file():
            raise UsageError(
                f"{folder} has no {name}. A task is a folder with task.py (reference, "
                "make_inputs, BENCH, CHECK) and kernel.py (run)."
            )
    name = folder.resolve().name
    start = read_text(folder / "kernel.py")
    origin = None if folder.parent == _BUILT_IN else Origin.of("folder", folder / "kernel.py")
    return TaskSources(name=name, files=_task_files(folder), start=start, origin=origin)


def read_text(path: Path) -> str:
    """With LF line ends and no byte order mark, however it was saved."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file. Name a text file.")
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_SOURCE_BYTES:
        raise UsageError(f"{path} is too large: the limit is {MAX_SOURCE_BYTES // 1024} KB.")
    text = _decode(data)
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: it holds null bytes.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _find(task: str) -> Path:
    if task in built_in_tasks() and not (Path(task) / "task.py").is_file():
        return _BUILT_IN / task
    path = Path(task).expanduser()
    try:
        if task and path.is_dir():
            return path
        if path.is_file() and path.name in ("task.py", "kernel.py"):
            return path.parent
        problem = f"{task} is not a task folder." if path.is_file() else f"Unknown task {task!r}."
    except OSError as error:
        problem = f"The task cannot be read: {error.strerror}."
    known = built_in_tasks()
    guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(task, known, 1))
    raise UsageError(
        f"{problem}{guess} Give a folder with task.py and kernel.py, or one of: {', '.join(known)}."
    )


def _task_files(folder: Path) -> dict[str, str]:
    siblings = {path.stem: path for path in folder.glob("*.py") if path.is_file()}
    files: dict[str, str] = {}
    wanted = {"task"}
    while wanted:
        path = siblings.pop(wanted.pop())
        files[path.name] = read_text(path)
        imports = re.findall(r"^\s*(?:from|import)\s.*", files[path.name], re.MULTILINE)
        wanted |= siblings.keys() & set(re.findall(r"\w+", " ".join(imports)))
        if len(files) > MAX_TASK_FILES:
            raise UsageError(f"task.py imports over {MAX_TASK_FILES} files from its folder.")
    return files


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    data = data.removeprefix(codecs.BOM_UTF8)
    declared = _COOKIE.match(data)
    # From here on the text is UTF-8, and must not say otherwise.
    data = _COOKIE.sub(rb"\1utf-8", data)
    for encoding in (declared[2].decode() if declared else "utf-8", "utf-8"):
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    return data.decode("cp1252", errors="replace")
