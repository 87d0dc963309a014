"""Applies a model's reply to a kernel: all of it, or none.

A block must match in one place. Whitespace is forgiven, and other text is never guessed.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from flopsmith.agents.edit_format import (
    EditBlock,
    EditRefused,
    NoChange,
    answer_lines,
    find_blocks,
    find_whole_file,
)
from flopsmith.files import MAX_SOURCE_BYTES
from flopsmith.pysource.parsing import parse

_MAX_MATCHES = 8
_MAX_QUOTED_LINES = 12
_MAX_QUOTED_COLUMNS = 200
_TAB_COLUMNS = 4


def apply_reply(source: str, reply: str) -> str:
    """The source after the reply's SEARCH/REPLACE blocks, or the whole file that it holds.

    Raises `EditRefused`, whose message tells the reply's writer how to mend it.
    """
    lines = answer_lines(reply)
    if blocks := find_blocks(lines):
        return apply_blocks(source, blocks)
    return _finished(source, _lines(find_whole_file(source, lines)))


def apply_blocks(source: str, blocks: Sequence[EditBlock]) -> str:
    """The source after the blocks, each of which sees what those before it wrote."""
    lines = _lines(source)
    for number, block in enumerate(blocks, 1):
        _check_size(lines)
        try:
            lines = _apply_block(lines, block)
        except EditRefused as refusal:
            again = "; send all the blocks again" if len(blocks) > 1 else ""
            raise EditRefused(f"Block {number} {refusal} Nothing was applied{again}.") from None
    edited = _finished(source, lines)
    doubtful = [number for number, block in enumerate(blocks, 1) if len(block.readings()) > 1]
    if doubtful and parse(edited) is None:
        raise EditRefused(
            f"Block {doubtful[0]} has more than one `=======` line, and the result is not Python. "
            "Give each block one divider. Nothing was applied."
        )
    return edited


def _lines(source: str) -> list[str]:
    return source.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _finished(source: str, lines: list[str]) -> str:
    """Joins the lines in the style of `source`."""
    _check_size(lines)
    if _content(lines) == _content(_lines(source)):
        raise NoChange("The edit leaves the code unchanged. Send one that changes the kernel.")
    newline = "\r\n" if source.count("\r\n") * 2 > source.count("\n") else "\n"
    edited = newline.join(lines) + (newline if source.endswith("\n") else "")
    # A lone surrogate can arrive in JSON, and could then not be written to a file.
    return edited.encode(errors="replace").decode()


def _content(lines: list[str]) -> list[str]:
    return [line.rstrip() for line in lines if line.strip()]


def _check_size(lines: list[str]) -> None:
    if sum(map(len, lines)) + len(lines) > MAX_SOURCE_BYTES:
        raise EditRefused(
            f"The file would be over the limit of {MAX_SOURCE_BYTES:,} characters. "
            "Nothing was applied; write a shorter kernel."
        )


def _apply_block(lines: list[str], block: EditBlock) -> list[str]:
    """The lines after one block. A refusal's message goes on from the words "Block N"."""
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
    mapping = _depth_map(search, lines[start:end])
    if mapping is None:
        return None
    return [*lines[:start], *_reindented(replace, mapping, _uses_tabs(lines)), *lines[end:]]


def _replace_within_line(
    lines: list[str], search: list[str], replace: list[str]
) -> list[str] | None:
    """Replaces whole tokens in one line of code, for a SEARCH such as `BLOCK=64`."""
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
    """REPLACE less its copies of the blank lines around SEARCH, which were not matched."""
    for _ in range(2):
        shared = min(_leading_blanks(search), _leading_blanks(replace))
        search, replace = search[::-1], replace[shared:][::-1]
    return replace


def _leading_blanks(lines: list[str]) -> int:
    return next((row for row, line in enumerate(lines) if line), len(lines))


def _miss(lines: list[str], search: list[str]) -> str:
    """The refusal of a SEARCH that matches nowhere, with the lines that come nearest."""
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


def _depth_map(search: list[str], found: list[str]) -> dict[int, int] | None:
    """The file's depth for each depth in SEARCH, or None if the two nest differently."""
    pairs = sorted(set(zip(_depths(search), _depths(found), strict=True)))
    mapping = dict(pairs)
    targets = list(mapping.values())
    return mapping if len(mapping) == len(pairs) and targets == sorted(targets) else None


def _reindented(replace: list[str], mapping: dict[int, int], tabs: bool) -> list[str]:
    """Carries a replacement from the model's indentation to the file's."""
    if min(_depths(replace), default=None) == min(mapping.values()) > min(mapping):
        mapping = {0: 0}  # Only SEARCH had lost its indentation.
    return [_moved(line, mapping, tabs) if line else line for line in replace]


def _uses_tabs(lines: list[str]) -> bool:
    starts = [line[0] for line in lines if line.strip()]
    return starts.count("\t") > starts.count(" ")


def _moved(line: str, mapping: dict[int, int], tabs: bool) -> str:
    depth = _depth(line)
    anchor = max((known for known in mapping if known <= depth), default=min(mapping))
    columns = max(mapping[anchor] + depth - anchor, 0)
    levels, spaces = divmod(columns, _TAB_COLUMNS) if tabs else (0, columns)
    return "\t" * levels + " " * spaces + line.lstrip()


def _depths(lines: list[str]) -> list[int]:
    return [_depth(line) for line in lines if line.strip()]


def _depth(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(_TAB_COLUMNS))
