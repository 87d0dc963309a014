"""What the formats of leaderboards share. A problem lists its workloads, and takes a submission."""

import textwrap
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from flopsmith.formats.task import TaskLocation
from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.statements import File, names_bound

MAX_WORKLOADS = 1000

_Model = TypeVar("_Model", bound=BaseModel)
_MOST_DESCRIBED = 5000
"""In characters. The prompt holds task.py, and must still have room for its shapes."""


def require_no_example(given: TaskLocation, kind: str) -> None:
    if given.example or given.function:
        raise UsageError(f"{given.path} is {kind}, which takes neither :FUNCTION nor --example.")


def validated(kind: type[_Model], data: object, where: str) -> _Model:
    """Raises `UsageError`, naming the first field that is wrong."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"][:3]))
        what = f"`{field}`: {fault['msg']}" if field else "it holds no mapping of names to values"
        raise UsageError(f"{where} cannot be used: {what}.") from None


def docstring(title: str, description: str | None) -> str:
    """For task.py. Whatever the description holds, it stays text."""
    text = textwrap.dedent(description or "").strip()[:_MOST_DESCRIBED]
    text = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    text = text.replace("\\", "\\\\").replace('"', "'")
    # Indented, since a line such as `reference = ...` is looked for at the margin.
    return f'"""{title}\n\n{textwrap.indent(text, "    ")}\n"""' if text else f'"""{title}"""'


def with_entry_point(winner: str, name: str) -> str:
    """The judge also takes `run` or `ModelNew`, and a leaderboard only its own name."""
    defined = names_bound(File.of(winner).body)
    for other, value in (("run", "run"), ("ModelNew", "ModelNew()")):
        if name not in defined and other in defined:
            return f"{winner.rstrip()}\n\n\n{name} = {value}\n"
    return winner
