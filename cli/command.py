"""Makes a function into a command: with the flags of `Settings`, `--json`, and short errors."""

import inspect
import typing
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import BaseModel
from typer import Option

from flopsmith.cli.output import reporting_errors
from flopsmith.store.settings import Given, Settings

if TYPE_CHECKING:
    from rich.console import Console

    from flopsmith.graph.judges import Judges

TASK_HELP = (
    "A built-in task, a task folder, FILE.py:FUNCTION, a TritonBench, GEAK or KernelBench file, "
    "or the folder of a GPU MODE or SOL-ExecBench problem."
)
Task = Annotated[str, Option(metavar="NAME_OR_PATH", help=TASK_HELP)]
RunTask = Annotated[str | None, Option(metavar="NAME_OR_PATH", help=TASK_HELP)]
Kernel = Annotated[
    Path | None, Option(metavar="FILE", help="The kernel to work on. Default: the task's own.")
]
Resume = Annotated[Path | None, Option(metavar="DIR", help="Go on with this run.")]
Replies = Annotated[
    list[Path] | None, Option(metavar="FILE", help="With --resume: a reply for manual.")
]
ReplyFolder = Annotated[
    Path | None, Option(metavar="DIR", help="With --resume: replies, named as their prompts.")
]
Jobs = Annotated[int | None, Option(min=1, max=32, help="Runs at a time. Default: as many as fit.")]
_Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]
_Function = Callable[..., int | None]


@dataclass(frozen=True)
class Command:
    """What a command's function gets before its own arguments."""

    given: Given
    """The settings that it offers, each None unless its flag was given."""
    as_json: bool
    console: "Console"
    """For people. Under --json it writes to stderr."""
    judges: "Judges"

    def answer(self, document: BaseModel) -> bool:
        """Prints the document under --json, and says whether it has."""
        if self.as_json:
            print(document.model_dump_json(indent=2, ensure_ascii=True))
        return self.as_json


def command(*settings: str, has_json: bool = True) -> Callable[[_Function], _Function]:
    """Adds a flag for each of the named settings. The function returns the exit code, or None."""

    def decorate(function: _Function) -> _Function:
        def call(context: typer.Context, as_json: bool = False, **arguments: Any) -> None:
            from rich.console import Console

            from flopsmith.graph.judges import Judges

            given = {name: arguments.pop(name) for name in settings}
            console = Console(stderr=as_json, markup=False, emoji=False, highlight=False)
            with reporting_errors(as_json), closing(context.obj or Judges()) as judges:
                status = function(Command(given, as_json, console, judges), **arguments)
            raise typer.Exit(status or 0)

        context, as_json, _ = inspect.signature(call).parameters.values()
        own = list(inspect.signature(function).parameters.values())[1:]
        flags = [*map(_flag, settings), *[as_json.replace(annotation=_Json)] * has_json]
        # Typer reads a command's flags from its signature.
        vars(call)["__signature__"] = inspect.Signature([context, *own, *flags])
        call.__name__, call.__doc__ = function.__name__, function.__doc__
        call.__annotations__ = {}
        return call

    return decorate


def _flag(name: str) -> inspect.Parameter:
    """The flag of a setting. It takes plain values, which `Settings` then checks."""
    field = Settings.model_fields[name]
    kinds = typing.get_args(field.annotation) or [field.annotation]
    kind: Any = next((kind for kind in (bool, int, float, Path) if kind in kinds), str)
    help = field.description
    if field.default == []:
        kind = list[str]
    elif kind is bool:
        help = f"{help} Default: {'yes' if field.default else 'no'}."
    elif field.default is not None:
        help = f"{help} Default: {field.default:{'' if kind is str else ',.10g'}}."
    annotation = Annotated[kind | None, Option(metavar=field.title, help=help)]
    kind_of_parameter = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind_of_parameter, default=None, annotation=annotation)
