"""Imports source text, and finds its lines in a traceback."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType


def import_file(path: Path) -> ModuleType:
    """From a real file, because Triton reads a kernel's source back from it."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module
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
