"""Finds a line of C++ in the Python file whose strings it came from."""

from difflib import SequenceMatcher, get_close_matches
from pathlib import Path

ORIGIN = "origin.txt"
"""In each build's folder: a copy of the Python file that asked for the build."""


def locate(folder: Path, file: str, number: int) -> tuple[int | None, str] | None:
    """The line's number in the Python file and its text, or None if `file` is not the build's."""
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
    tag, start, end, first, last = next(each for each in matcher.get_opcodes() if row < each[2])
    if tag == "equal" or end - start == last - first:
        return first + row - start
    # Formatted or hipified, or in a string that the file defines out of order.
    for low, high in ((first, last), (0, len(origin))):
        for nearest in get_close_matches(lines[row], origin[low:high], n=1):
            return origin.index(nearest, low)
    return None


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text(errors="replace").split("\n")]
