"""The page as one file. It runs nothing and fetches nothing, whatever a model has written."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from flopsmith.agents.attempt import HEADINGS
from flopsmith.profiler import text as profiler_text
from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.report.page.attempt_charts import ALLOWED_UNITS, error_chart, speedup_chart
from flopsmith.report.page.diffs import clipped, diff_of, line_of
from flopsmith.report.page.headline import headline_of
from flopsmith.report.page.record import Record
from flopsmith.report.page.roofline_chart import contenders_of, roofline_chart
from flopsmith.report.text import ratio_text

_TEMPLATES = Path(__file__).parent / "templates"
# Controls, and the marks that hide or reorder text, so that code would read as other code.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
_HEADING = re.compile(
    rf"^({'|'.join(each for route in HEADINGS.values() for each in route)}): ", re.MULTILINE
)


def render_page(record: Record) -> str:
    style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
    contenders, background = contenders_of(record), record.background
    page = _environment().get_template("page.html.j2")
    return page.render(
        record=record,
        result=record.result,
        background=background,
        headline=headline_of(record),
        contenders=contenders,
        speedups=speedup_chart(record),
        errors=error_chart(record),
        roofline=background and roofline_chart(background.roof, contenders),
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
