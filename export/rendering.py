"""Renders the templates. Text from users and models reaches them only through these filters."""

import re
import textwrap
import unicodedata
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from flopsmith.export.facts import literal

_WIDTH = 100


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(f"{template}.py.j2").render(values)


def identifier(text: str) -> str:
    """A name for a file, an op and a function."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:60]
    # pytest would collect a module called test_*.
    return name if re.match(r"(?!test(_|$))[A-Za-z]", name) else f"kernel_{name}".rstrip("_")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"literal": literal, "prose": _prose}
    return environment


def _prose(text: str) -> str:
    """For the inside of a docstring."""
    lines = textwrap.wrap(text, _WIDTH - 3, break_long_words=False, break_on_hyphens=False)
    escaped = ("".join(repr(each)[1:-1] for each in line).replace('"', '\\"') for line in lines)
    return "\n".join(escaped)
