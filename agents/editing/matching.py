"""Finds the one place that a block means. Whitespace is forgiven; other text is never guessed."""

import re
from collections import defaultdict
from itertools import islice

from flopsmith.agents.editing.blocks import Block
from flopsmith.agents.editing.indentation import depth_map, reindent, uses_tabs
from flopsmith.agents.editing.refusal import EditRefused

_MAX_MATCHES = 8
_MAX_QUOTED_LINES = 12
_MAX_QUOTED_COLUMNS = 200


def apply_block(lines: list[str], block: Block) -> list[str]:
    """A refusal's message goes on from the words "Block N"."""
    for search, replace in block.readings():
        if not any(search):
            raise EditRefused(
                "has an empty SEARCH. To insert code, search for the line next to it and repeat "
                "that line in REPLACE."
            )
        edited = _replace_lines(lines, search, replace)
        if edited is None:
            edited = _replace_within_line(lines, search, replace)
        if edited is not None:
            return edited
    raise EditRefused(_miss(lines, search))


def _replace_lines(lines: list[str], search: list[str], replace: list[str]) -> list[str] | None:
    starts = _occurrences([line.rstrip() for line in lines], search)
    spans = [(start, start + len(search)) for start in starts]
    if not spans:
        rows = [row for row, line in enumerate(lines) if line.strip()]
        wanted = [line.strip() for line in search if line]
        starts = _occurrences([lines[row].strip() for row in rows], wanted)
        spans = [(rows[start], rows[start + len(wanted) - 1] + 1) for start in starts]
        replace = _without_shared_blanks(search, replace)
    if not spans:
        return None
    _require_unique([start for start, _ in spans])
    start, end = spans[0]
    mapping = depth_map(search, lines[start:end])
    if mapping is None:
        return None
    return [*lines[:start], *reindent(replace, mapping, uses_tabs(lines)), *lines[end:]]


def _replace_within_line(
    lines: list[str], search: list[str], replace: list[str]
) -> list[str] | None:
    """For a SEARCH such as `BLOCK=64`: whole tokens of one line of code."""
    if len(search) != 1 or len(replace) != 1:
        return None
    old, new = search[0].strip(), replace[0].strip()
    pattern = re.compile(rf"(?<![\w.]){re.escape(old)}(?![\w.])")
    hits = (
        (row, hit)
        for row, line in enumerate(lines)
        if old in line
        for hit in pattern.finditer(line.partition("#")[0])
    )
    found = list(islice(hits, _MAX_MATCHES))
    if not found:
        return None
    _require_unique([row for row, _ in found])
    row, hit = found[0]
    line = lines[row][: hit.start()] + new + lines[row][hit.end() :]
    return [*lines[:row], line, *lines[row + 1 :]]


def _occurrences(lines: list[str], wanted: list[str]) -> list[int]:
    text, needle = ("\n" + "\n".join(part) + "\n" for part in (lines, wanted))
    rows: list[int] = []
    at = text.find(needle)
    while at >= 0 and len(rows) < _MAX_MATCHES:
        rows.append(text.count("\n", 0, at))
        at = text.find(needle, at + 1)
    return rows


def _require_unique(rows: list[int]) -> None:
    if len(rows) > 1:
        places = " and ".join(f"line {row + 1}" for row in rows)
        raise EditRefused(
            f"matches more than once: at {places}. Add neighbouring lines to SEARCH, and to "
            "REPLACE, until it matches one place."
        )


def _without_shared_blanks(search: list[str], replace: list[str]) -> list[str]:
    """Blank lines around SEARCH were not matched, so their copies in REPLACE must go too."""
    for _ in range(2):
        shared = min(_leading_blanks(search), _leading_blanks(replace))
        search, replace = search[::-1], replace[shared:][::-1]
    return replace


def _leading_blanks(lines: list[str]) -> int:
    return next((row for row, line in enumerate(lines) if line), len(lines))


def _miss(lines: list[str], search: list[str]) -> str:
    start = _nearest(lines, search)
    advice = "Copy SEARCH from the current file, character for character."
    if start is None:
        first = next(line for line in search if line).strip()[:_MAX_QUOTED_COLUMNS]
        return f"matches nowhere, and no line of the file resembles `{first}`. {advice}"
    near = lines[start : start + min(len(search), _MAX_QUOTED_LINES)]
    quoted = "\n".join(line[:_MAX_QUOTED_COLUMNS] for line in near)
    return (
        f"matches nowhere. The nearest real lines, from line {start + 1}, are:\n{quoted}\n"
        f"{_first_difference(lines, search, start)}{advice}"
    )


def _nearest(lines: list[str], search: list[str]) -> int | None:
    """Where the file shares most words with the head of SEARCH, line for line."""
    wanted = [set(re.findall(r"\w+", line)) for line in search[:_MAX_QUOTED_LINES]]
    scores: dict[int, float] = defaultdict(float)
    for row, line in enumerate(lines):
        words = set(re.findall(r"\w+", line))
        for offset, other in enumerate(wanted[: row + 1]):
            if shared := len(words & other):
                scores[row - offset] += shared / (len(words) + len(other) - shared)
    return max(scores, key=scores.__getitem__, default=None)


def _first_difference(lines: list[str], search: list[str], start: int) -> str:
    for row, (real, given) in enumerate(zip(lines[start:], search, strict=False), start + 1):
        if real.strip() != given.strip():
            real, given = (line.strip()[:_MAX_QUOTED_COLUMNS] for line in (real, given))
            return f"At line {row} the file has `{real}`, where SEARCH has `{given}`. "
    return ""
