"""`flopsmith init`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flopsmith.cli import options
from flopsmith.cli.output import command
from flopsmith.files import expanded
from flopsmith.protocol.errors import UsageError


def init(
    folder: Annotated[
        Path | None, Argument(help="Where to write. Default: a folder named after the task.")
    ] = None,
    task: Annotated[
        str, Option(metavar="NAME_OR_PATH", help=f"What to start from. {options.TASK_HELP}")
    ] = "softmax",
    example: options.Example = None,
    shape: options.Shape = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The same as FOLDER.")] = None,
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Write a task folder to edit: a built-in task's, or one made from your own code."""
    from flopsmith.graph.intake import find_task, lowered
    from flopsmith.report.verdict import say
    from flopsmith.store.settings import Settings
    from flopsmith.store.task_folder import require_free, write_task_folder

    given = {
        **{"example": example, "shape": shape},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout},
    }
    with command(as_json) as console:
        if folder and out and folder != out:
            raise UsageError("Name the folder once, with or without --out.")
        settings = Settings.of(given)
        sources = find_task(task, settings)
        place = expanded(folder or out or f"{sources.name}_task")
        require_free(place, ["task.py", "kernel.py", *sources.files])
        sources = lowered(sources, settings)
        written = write_task_folder(place, sources)
        say([note.text for note in sources.notes], "Note", "yellow", console)
        say([f"{place}: {', '.join(written[:6])}"], "Wrote", "bold", console)
        then = f"edit task.py, then: flopsmith check --task {shlex.quote(str(place.absolute()))}"
        say([then], "Next", "bold", console)
        if as_json:
            print(json.dumps({"folder": str(place), "files": written, "notes": sources.notes}))
