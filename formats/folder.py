"""A task folder: task.py and kernel.py."""

import re
from pathlib import Path

from flopsmith.files import read_text
from flopsmith.formats.task import Origin, TaskSources
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import CALLS_FILE, DATA_FILE, VALUES_FILE

MAX_TASK_FILES = 32
_MAX_DATA_BYTES = 16 * 2**20
_ORIGINAL = re.compile(r"^reference\s*=\s*[\"']([\w .-]+\.py)[\"']", re.MULTILINE)


def read_folder(folder: Path, is_built_in: bool) -> TaskSources:
    for name in ("task.py", "kernel.py"):
        if not (folder / name).is_file():
            raise UsageError(
                f"{folder} has no {name}. A task is a folder with task.py (reference, "
                "make_inputs, BENCH, CHECK) and kernel.py (run)."
            )
    start, files = read_text(folder / "kernel.py"), _with_imports(folder)
    if original := _ORIGINAL.search(files["task.py"]):
        for path in (folder / original[1], *sorted(folder.glob("project/**/*.py"))):
            files[str(path.relative_to(folder))] = read_text(path)
        for name in (VALUES_FILE, DATA_FILE, CALLS_FILE):
            if (folder / name).exists():
                files[name] = read_text(folder / name, _MAX_DATA_BYTES)
    origin = None if is_built_in else Origin.of("folder", folder / "kernel.py")
    return TaskSources(name=folder.resolve().name, files=files, start=start, origin=origin)


def _with_imports(folder: Path) -> dict[str, str]:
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
