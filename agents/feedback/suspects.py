"""Code that often explains a wrong output, which raises no error to go by."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class _Suspect:
    line: str
    """A pattern for one changed line."""
    hint: str
    context: str = ""
    """A pattern that the file must hold too."""
    unless: str | None = None


_SUSPECTS = (
    _Suspect(
        line=r"@triton\.autotune|tl\.atomic_add",
        context=r"(?s)@triton\.autotune.*tl\.atomic_add",
        unless="reset_to_zero|restore_value",
        hint="Autotuning repeats the atomic adds: name that buffer in `reset_to_zero`.",
    ),
    _Suspect(
        line=r"tl\.atomic_add",
        unless=r"torch\.zeros|new_zeros|zero_\(",
        hint="Atomic adds need a buffer that is zeroed in every call.",
    ),
    _Suspect(
        line=r"other ?= ?0(\.0*)?\b(?!\.)",
        context=r"tl\.(max|min)\(",
        hint='Masked lanes filled with 0 take part in a maximum or minimum: use `-float("inf")` '
        'or `float("inf")` there.',
    ),
    _Suspect(
        line=r"tl\.zeros\(.*float16|out_dtype ?= ?tl\.float16",
        hint="A 16-bit accumulator loses too much: make it `tl.float32`.",
    ),
    _Suspect(
        line=r"tl\.(load|store)\([^,]*\)$|tl\.store\([^,]*,[^,]*\)$",
        hint="This access has no mask: add one if a ragged shape can take it past an edge.",
    ),
    _Suspect(
        line=r"(grid|range\(|\[\().*//",
        hint="Floor division drops the last, partial block: use `cdiv`.",
    ),
)


def suspicious_lines(source: str, changed: list[int]) -> dict[int, str]:
    """A hint for each kind of suspect among the changed lines, the likeliest first."""
    lines = source.split("\n")
    code = {number: lines[number - 1].partition("#")[0].strip()[:400] for number in changed}
    hints: dict[int, str] = {}
    for suspect in _SUSPECTS:
        excused = suspect.unless and re.search(suspect.unless, source)
        if excused or not re.search(suspect.context, source):
            continue
        if found := next((n for n in changed if re.search(suspect.line, code[n])), None):
            hints.setdefault(found, suspect.hint)
    return hints
