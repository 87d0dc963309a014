"""The page as one file. It runs nothing and fetches nothing, whatever a model has written."""

import base64
import difflib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from flopsmith.agents.attempt import HEADINGS
from flopsmith.profiler import wording
from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.report.acceleration import ModelResult
from flopsmith.report.advice import advice_on
from flopsmith.report.page.charts import (
    error_chart,
    roofline_chart,
    roofline_points,
    speedup_chart,
)
from flopsmith.report.page.headline import headline_of
from flopsmith.report.page.record import PageRecord
from flopsmith.report.text import ALLOWED_UNITS, outcome_of, printable, ratio_text

_CONTEXT = 3
_MOST_SHOWN = 400
_MOST_CHARACTERS = 24_000
_LONGEST_LINE = 500
_MOST_COMPARED = 2_000
"""Comparing takes time by the square of the lines, or worse."""


class DiffLine(NamedTuple):
    kind: Literal["same", "added", "removed", "gap"]
    number: int | None
    """In the new file, which is the one that feedback speaks of."""
    text: str


@dataclass(frozen=True)
class ShownDiff:
    """The change from one kernel to another, cut to a size that a page can hold many of."""

    lines: list[DiffLine]
    added: int
    removed: int
    left_out: int


def diff_of(before: str, after: str) -> ShownDiff:
    lines = list(_changes(_split(before), _split(after)))
    shown, room = list[DiffLine](), _MOST_CHARACTERS
    for line in lines[:_MOST_SHOWN]:
        shown.append(line._replace(text=clipped(line.text, _LONGEST_LINE)))
        if (room := room - len(shown[-1].text)) < 0:
            break
    kinds = [line.kind for line in lines]
    return ShownDiff(shown, kinds.count("added"), kinds.count("removed"), len(lines) - len(shown))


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
    # Not `splitlines`, which also splits where Python counts no line.
    return source.removesuffix("\n").split("\n") if source else []


def _changes(old: list[str], new: list[str]) -> Iterator[DiffLine]:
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
            yield DiffLine("gap", None, "")
        for tag, old_from, old_to, new_from, new_to in group:
            if tag != "equal":
                yield from (DiffLine("removed", None, text) for text in old[old_from:old_to])
            for at in range(new_from, new_to):
                yield DiffLine("same" if tag == "equal" else "added", skipped + at + 1, new[at])


def _shared_start(old: list[str], new: list[str]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


_TEMPLATES = Path(__file__).parent / "templates"
_HEADING = re.compile(
    rf"^({'|'.join(word for route in HEADINGS.values() for word in route)}): ", re.MULTILINE
)


def render_page(record: PageRecord) -> str:
    points, background = roofline_points(record), record.background
    return _render(
        "run.html.j2",
        record=record,
        result=record.result,
        background=background,
        headline=headline_of(record),
        advice=record.optimizes and advice_on(record.result, record.is_edited),
        points=points,
        speedups=speedup_chart(record),
        errors=error_chart(record),
        roofline=background and roofline_chart(background.roof, points),
    )


def render_model_page(result: ModelResult) -> str:
    return _render("model.html.j2", result=result)


def _render(template: str, **values: object) -> str:
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = _environment().get_template(template)
    return page.render(values, style=Markup(style), style_hash=Markup(digest))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "time": time_text,
        "size": size_text,
        "flops": flops_text,
        "ratio": ratio_text,
        "duration": _duration_text,
        "clipped": clipped,
        "sections": _sections,
    }
    environment.globals |= {
        "diff_of": diff_of,
        "line_of": line_of,
        "outcome_of": outcome_of,
        "profile_wording": wording,
        "allowed_units": ALLOWED_UNITS,
    }
    return environment


def _visible(value: object) -> object:
    if type(value) is not str:  # Markup is the templates' own, and must stay Markup.
        return value
    return printable(value)


def _sections(feedback: str) -> list[tuple[str, str]]:
    """Each heading with its text. The line of facts that comes first has no heading."""
    parts = ["", *_HEADING.split(feedback)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [(heading, text.strip()) for heading, text in pairs if heading or text.strip()]


def _duration_text(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
