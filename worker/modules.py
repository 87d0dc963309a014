"""Imports source text, and finds its lines in a traceback."""

import importlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_MOST_PLACED_CHARS = 500
"""Messages are cut at 600, and must keep their place."""


def import_file(path: Path) -> ModuleType:
    """From a real file, because Triton reads a kernel's source back from it."""
    name = path.stem
    if (path.parent / PROJECT).is_dir():  # The user's modules may have any name, this one too.
        _search_project(path.parent)
        name = f"_flopsmith_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def line_in(path: Path, error: BaseException) -> int | None:
    """The innermost line of `path` on the way to the error."""
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return error.lineno
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
    return lines[-1] if lines else None


def summary(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def placed_summary(error: BaseException, named: Path | None = None) -> str:
    """With the innermost of the user's lines that led to it, unless the `named` file has that."""
    text = summary(error)
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, frame.f_globals, line) for frame, line in frames]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, {}, error.lineno))
    for file, names, line in reversed(places):
        if (path := Path(file)) == named:
            break
        if name := _name_for_the_user(path, names):
            return f"{text[:_MOST_PLACED_CHARS].rstrip('.')} ({name}, line {line})"
    return text


def _name_for_the_user(path: Path, names: dict[str, Any]) -> str | None:
    """`names` are the file's globals. None for a file that is not the user's."""
    if not path.is_relative_to(Path.cwd()):
        return None
    if isinstance(loader := names.get("__loader__"), _Uncached):
        return f"{loader.name.replace('.', '/')}.py"
    if path.name == "original.py" and path.parent.name != PROJECT:
        return "the original"
    return path.relative_to(Path.cwd()).as_posix().partition(f"{PROJECT}/")[2] or None


PROJECT = "project"
_BINDING = "binding.json"


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def project_files(task_files: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in task_files.items() if name.startswith(f"{PROJECT}/")}


def runner_files(task_files: Mapping[str, str], module: str | None) -> dict[str, str]:
    """What a runner needs to stand in for the user's module: neither task.py nor the original."""
    return {**project_files(task_files), _BINDING: json.dumps({"module": module})}


def is_bound(folder: Path) -> bool:
    """Whether `runner_files` lie in it, so that calls name their function."""
    return (folder / _BINDING).exists()


def import_bound(path: Path) -> ModuleType:
    return import_as(path, json.loads((path.parent / _BINDING).read_text())["module"])


def import_as(path: Path, module: str | None) -> ModuleType:
    """As the user's `module`, so that relative imports work, and the package's of it too."""
    _search_project(path.parent)
    if module is None:
        return import_file(path)
    finder = _Substitute(module, path)
    sys.modules.pop(finder.name, None)
    sys.meta_path.insert(0, finder)
    try:
        return importlib.import_module(finder.name)
    finally:
        sys.meta_path.remove(finder)


def _search_project(folder: Path) -> None:
    if str(folder / PROJECT) not in sys.path:
        sys.path.insert(0, str(folder / PROJECT))


class _Substitute:
    """A name that ends in `.__init__` means the package's own file."""

    def __init__(self, module: str, path: Path) -> None:
        self.name, self._path = module.removesuffix(".__init__"), path
        self._is_package = self.name != module

    def find_spec(self, name: str, search: object, target: object = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        inside = [str(Path(root, *name.split("."))) for root in sys.path]
        return importlib.util.spec_from_file_location(
            name,
            self._path,
            loader=_Uncached(name, str(self._path)),
            submodule_search_locations=inside if self._is_package else None,
        )


class _Uncached(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)
