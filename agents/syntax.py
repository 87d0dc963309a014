"""Reads a candidate's syntax without running it."""

import ast
import warnings

from flopsmith.judge.parsing import parse_python


def parse(source: str) -> ast.Module | None:
    """None for text that is not Python: reporting that is the judge's job."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return parse_python(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def line_of(source: str, number: int | None) -> str | None:
    lines = source.split("\n")
    return lines[number - 1].strip()[:200] if number and 0 < number <= len(lines) else None
