"""Renders the templates in this folder. Values are inserted as text, never read as templates."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from flopsmith.profiler.techniques import Technique
from flopsmith.profiler.wording import profile_text


def render(template: str, /, **values: object) -> str:
    """`template` is a file's name without `.j2`. A value that is missing is an error."""
    return _ENVIRONMENT.get_template(f"{template}.j2").render(values).strip()


def quoted_file(name: str) -> str:
    """A file in this folder that a prompt shows as it is."""
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def _fenced(code: str, language: str = "python") -> str:
    """A fence longer than any run of backticks inside, so that the code cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters |= {"fenced": _fenced, "profile_text": profile_text}
_ENVIRONMENT.globals |= {"quoted_file": quoted_file, "Technique": Technique}
