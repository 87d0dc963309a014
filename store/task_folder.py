"""Writes a task as a folder for its user to edit."""

import os
from collections.abc import Iterable
from pathlib import Path

from flopsmith.formats.registry import TaskSources
from flopsmith.protocol.errors import UsageError
from flopsmith.store.folder import writing


def require_free(folder: Path, names: Iterable[str]) -> None:
    if any(each.exists() and not each.is_dir() for each in (folder, *folder.parents)):
        raise UsageError(f"{folder} cannot be a folder: a file is in the way.")
    for name in names:
        if os.path.lexists(folder / name):
            raise UsageError(
                f"{folder / name} exists, and would be overwritten. Name a new folder."
            )


def write_task_folder(folder: Path, task: TaskSources) -> list[str]:
    files = {"task.py": "", "kernel.py": task.start} | task.files
    require_free(folder, files)
    with writing(folder):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    return list(files)
