"""Cuts a failed build's output down to its first errors, each with the kernel file's line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flopsmith.protocol.failures import Refused
from flopsmith.worker.native.origin import locate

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
