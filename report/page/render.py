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
from flopsmith.judge.verdict import Ratio
from flopsmith.profiler import profile as profiler_text
from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.report.page.charts import (
    error_chart,
    roofline_chart,
    roofline_points,
    speedup_chart,
)
from flopsmith.report.page.record import PageRecord
from flopsmith.report.result import Translation
from flopsmith.report.text import ALLOWED_UNITS, ratio_text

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


_PROOF = "It was right in every check, and was judged again in a fresh process."


@dataclass(frozen=True)
class Headline:
    """The verdict in words. It claims no more than the judge has shown."""

    text: str
    tone: Literal["good", "slow", "failed", "open"]
    sentences: list[str]


def headline_of(record: PageRecord) -> Headline:
    result = record.result
    if result.status != "done":
        return _unfinished(record)
    if not record.optimizes:
        return _translated(result.translation)
    if result.best.is_start:
        kept = f"No kernel proved both right and faster than {record.start_name}, so that stays."
        return Headline("Nothing faster was found", "slow", [kept, *_against_peers(record)])
    tone: Literal["good", "slow"] = "good" if result.best.verdict.beats_best else "slow"
    return Headline(_gain(record), tone, [_PROOF, *_against_peers(record)])


def _unfinished(record: PageRecord) -> Headline:
    result = record.result
    text = "Waiting for a reply" if result.status == "waiting" else "Not finished"
    sentences = []
    if result.status == "running":
        sentences.append("The run was still going when this page was written, or was cut short.")
    if record.optimizes and result.best.is_start:
        sentences.append(f"Nothing has beaten {record.start_name} so far.")
    elif record.optimizes:
        # With a translation to come, the Triton kernel is confirmed before the run is done.
        doubt = "" if result.stopped else " It has not been confirmed in a fresh process."
        sentences.append(f"The best so far: {_gain(record)}.{doubt}")
    return Headline(text, "open", sentences)


def _translated(translation: Translation | None) -> Headline:
    if translation is None:
        return Headline("No translation passed", "failed", [])
    speed = translation.verdict.speed
    if translation.verdict.correct is None:
        doubt = "Only a GPU can show whether it is right, and how fast it is."
        return Headline("The translation compiles, but has not been run", "open", [doubt])
    gain = f", at {speed.gain.speedup:.2f}x over Triton" if speed else ""
    return Headline(f"The translation is correct{gain}", "good", [_PROOF])


def _gain(record: PageRecord) -> str:
    if (speed := record.speed) is None:
        return "A correct kernel, with no time"
    basis = ", estimated" if speed.basis == "estimated" else ""
    return f"{speed.speedup:.2f}x over {record.start_name}{basis}"


def _against_peers(record: PageRecord) -> list[str]:
    """How the winner stands against PyTorch, which may beat a win over a slow start."""
    speed, bench = record.speed, record.bench_speed
    if speed is None:
        return []
    ratios = {
        "eager PyTorch": None if record.result.starts_from_eager else speed.over_torch,
        "torch.compile": bench.over_compiled if bench else None,
    }
    standings = [f"{_standing(ratio)} {name}" for name, ratio in ratios.items() if ratio]
    verb = "is" if speed.basis == "measured" else "is estimated to be"
    return [f"It {verb} {', and '.join(standings)}."] if standings else []


def _standing(ratio: Ratio) -> str:
    return "level with" if ratio.standing == "level" else f"{ratio.standing} than"


_TEMPLATES = Path(__file__).parent / "templates"
# Controls, and the marks that hide or reorder text, so that code would read as other code.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_HEADING = re.compile(
    rf"^({'|'.join(word for route in HEADINGS.values() for word in route)}): ", re.MULTILINE
)


def render_page(record: PageRecord) -> str:
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    points, background = roofline_points(record), record.background
    page = _environment().get_template("page.html.j2")
    return page.render(
        record=record,
        result=record.result,
        background=background,
        headline=headline_of(record),
        points=points,
        speedups=speedup_chart(record),
        errors=error_chart(record),
        roofline=background and roofline_chart(background.roof, points),
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
    )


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
        "profile_text": profiler_text,
        "allowed_units": ALLOWED_UNITS,
    }
    return environment


def _visible(value: object) -> object:
    if type(value) is not str:  # Markup is the templates' own, and must stay Markup.
        return value
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", value)


def _sections(feedback: str) -> list[tuple[str, str]]:
    """Each heading with its text. The line of facts that comes first has no heading."""
    parts = ["", *_HEADING.split(feedback)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [(heading, text.strip()) for heading, text in pairs if heading or text.strip()]


def _duration_text(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
