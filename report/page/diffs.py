"""The change from one kernel to another, cut to a size that a page can hold many of."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

_CONTEXT = 3
_MOST_SHOWN = 400
_MOST_CHARACTERS = 24_000
_LONGEST_LINE = 500
_MOST_COMPARED = 2_000
"""Comparing takes time by the square of the lines, or worse."""


class Line(NamedTuple):
    kind: Literal["same", "added", "removed", "gap"]
    number: int | None
    """In the new file, which is the one that feedback speaks of."""
    text: str


@dataclass(frozen=True)
class Diff:
    lines: list[Line]
    added: int
    removed: int
    left_out: int


def diff_of(before: str, after: str) -> Diff:
    lines = list(_changes(_split(before), _split(after)))
    shown, room = list[Line](), _MOST_CHARACTERS
    for line in lines[:_MOST_SHOWN]:
        shown.append(line._replace(text=clipped(line.text, _LONGEST_LINE)))
        if (room := room - len(shown[-1].text)) < 0:
            break
    kinds = [line.kind for line in lines]
    return Diff(shown, kinds.count("added"), kinds.count("removed"), len(lines) - len(shown))


def clipped(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[:length]} [and {len(text) - length:,} more characters]"


def line_of(source: str | None, number: int | None) -> str | None:
    lines = _split(source or "")
    if number is None or not 0 < number <= len(lines):
        return None
    return clipped(lines[number - 1].strip(), _LONGEST_LINE)


def _split(source: str) -> list[str]:
    """Not `splitlines`, which also splits where Python counts no line."""
    return source.removesuffix("\n").split("\n") if source else []


def _changes(old: list[str], new: list[str]) -> Iterator[Line]:
    skipped = max(_shared_start(old, new) - _CONTEXT, 0)
    old, new = old[skipped:], new[skipped:]
    if (tail := _shared_start(old[::-1], new[::-1]) - 2 * _CONTEXT) > 0:
        old, new = old[:-tail], new[:-tail]
    groups = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= _MOST_COMPARED:
        matcher = difflib.SequenceMatcher(None, old, new)
        groups = [[*group] for group in matcher.get_grouped_opcodes(_CONTEXT)]
    for place, group in enumerate(groups):
        if place:
            yield Line("gap", None, "")
        for tag, old_from, old_to, new_from, new_to in group:
            if tag != "equal":
                yield from (Line("removed", None, text) for text in old[old_from:old_to])
            for at in range(new_from, new_to):
                yield Line("same" if tag == "equal" else "added", skipped + at + 1, new[at])


def _shared_start(old: list[str], new: list[str]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))
