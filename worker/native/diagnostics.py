"""Cuts a failed build's output down to its first errors, each with the kernel file's line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path

from flopsmith.protocol.failures import Refused

_MAX_ERRORS = 4
_MAX_LINE_CHARS = 300
_LAST_LINES = 6

# nvcc writes `file(12): error`; gcc and clang write `file:12:3: error`.
_PLACE = re.compile(r"(?P<file>[^\s:(]+)(?:\((?P<nvcc>\d+)\)|:(?P<gcc>\d+))[:,]")
_ERROR = re.compile(
    r"\b(?:(?:fatal |catastrophic )?error(?: #[\w-]+)?|fatal)\s*: (.*)"
    r"|((?:undefined reference|cannot find) .*)",
    re.IGNORECASE,
)
_INSTANTIATED = re.compile(r"at line (?P<nvcc>\d+) of (?P<file>\S+)(?P<gcc>)")
_NOISE = re.compile(r"\[\d+/\d+\] |FAILED: |ninja: |.*Error building extension|collect2: ")
_DETAIL = re.compile(r"\s+(argument|operand) types are: ")


ORIGIN = "origin.txt"
"""In each build's folder: a copy of the Python file that asked for the build."""


@dataclass(frozen=True)
class _Error:
    text: str
    line: int | None
    code: str | None

    def __str__(self) -> str:
        where = f"line {self.line}: " if self.line else ""
        quoted = f"\n    {self.code[:_MAX_LINE_CHARS]}" if self.code else ""
        return f"{where}{self.text[:_MAX_LINE_CHARS]}{quoted}"


def refusal(output: str, folder: Path) -> Refused:
    """For the build in `folder`, which failed with this output."""
    # ninja echoes each command, and PyTorch puts its own words before the first.
    lines = [line for line in output.splitlines() if line.strip() and not _NOISE.match(line)]
    # One error a line, since a template repeats its own for each type.
    firsts: dict[int | str, _Error] = {}
    for error in _errors(lines, folder):
        firsts.setdefault(error.line or error.text, error)
    errors = list(firsts.values())
    shown = [str(error) for error in errors[:_MAX_ERRORS]]
    if len(errors) > _MAX_ERRORS:
        shown.append(f"and {len(errors) - _MAX_ERRORS} more")
    shown = shown or [line[:_MAX_LINE_CHARS] for line in lines[-_LAST_LINES:]]
    message = "\n".join(["the native code does not build:", *shown]).replace(f"{folder}/", "")
    return Refused("compile", message, next((e.line for e in errors if e.line), None))


def _errors(lines: list[str], folder: Path) -> Iterator[_Error]:
    # An indented line is quoted code or a detail, whatever words it holds.
    found = {
        row: error
        for row, line in enumerate(lines)
        if not line[0].isspace() and (error := _ERROR.search(line))
    }
    rows = [-1, *found, len(lines)]
    for before, row, after in zip(rows, rows[1:], rows[2:], strict=False):
        details = [line.strip() for line in lines[row + 1 : after] if _DETAIL.match(line)]
        text = "; ".join([(found[row][1] or found[row][2] or "").rstrip(":"), *details[:1]])
        # An error inside a header is blamed on the line that led there.
        nearby = [*lines[row:after], *reversed(lines[before + 1 : row])]
        line, code = next(_places(nearby, folder), (None, None))
        yield _Error(text, line, code)


def _places(lines: list[str], folder: Path) -> Iterator[tuple[int | None, str]]:
    for line in lines:
        place = _PLACE.search(line[:1000]) or _INSTANTIATED.search(line)
        if place is None or "warning" in line:
            continue
        if located := locate(folder, place["file"], int(place["nvcc"] or place["gcc"])):
            yield located


def locate(folder: Path, file: str, number: int) -> tuple[int | None, str] | None:
    """A C++ line's number and text in the Python file. None if `file` is not the build's."""
    built = folder / file  # An absolute name stands as it is.
    if not (built.is_file() and built.resolve().is_relative_to(folder.parents[1].resolve())):
        return None
    lines, origin = _lines(built), _lines(folder / ORIGIN)
    if not 0 < number <= len(lines):
        return None
    row = _row_in(origin, lines, number - 1)
    return (None, lines[number - 1]) if row is None else (row + 1, origin[row])


def _row_in(origin: list[str], lines: list[str], row: int) -> int | None:
    matcher = SequenceMatcher(None, lines, origin, autojunk=False)
    tag, start, end, first, last = next(edit for edit in matcher.get_opcodes() if row < edit[2])
    if tag == "equal" or end - start == last - first:
        return first + row - start
    # Formatted or hipified, or in a string that the file defines out of order.
    for low, high in ((first, last), (0, len(origin))):
        for nearest in get_close_matches(lines[row], origin[low:high], n=1):
            return origin.index(nearest, low)
    return None


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text(errors="replace").split("\n")]
