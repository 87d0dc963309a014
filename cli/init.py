"""`flopsmith init`."""

import json
import os
import shlex
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flopsmith.cli.command import TASK_HELP, Command, command
from flopsmith.files import expanded, write_atomically
from flopsmith.protocol.errors import UsageError
from flopsmith.store.settings import OF_THE_JUDGE, OF_THE_TASK, Settings


@command(*OF_THE_TASK, *OF_THE_JUDGE)
def init(
    cli: Command,
    folder: Annotated[
        Path | None, Argument(help="Where to write. Default: a folder named after the task.")
    ] = None,
    task: Annotated[
        str, Option(metavar="NAME_OR_PATH", help=f"What to start from. {TASK_HELP}")
    ] = "softmax",
    out: Annotated[Path | None, Option(metavar="DIR", help="The same as FOLDER.")] = None,
) -> None:
    """Write a task folder to edit: a built-in task's, or one made from your own code."""
    from flopsmith.formats.registry import read_task
    from flopsmith.formats.task import recorded_calls
    from flopsmith.report.terminal import say, show_calls
    from flopsmith.store.run_folder import require_no_file_in_the_way, writing

    if folder and out and folder != out:
        raise UsageError("Name the folder once, with or without --out.")
    settings = Settings.of(cli.given)
    sources = read_task(task, settings.example, *settings.timing)
    place = expanded(folder or out or f"{sources.name}_task")
    require_no_file_in_the_way(place)
    _require_absent(place, ["task.py", "kernel.py", *sources.files])
    if sources.pending:  # Its task.py takes a sandbox to write.
        with closing(cli.judges.open(sources, settings)) as judge:
            sources = judge.task
    files = {"task.py": "", "kernel.py": sources.start} | sources.files
    _require_absent(place, files)
    with writing(place):
        for name, text in files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(place / name, text)
    notes = [note.text for note in sources.notes]
    show_calls(calls := recorded_calls(sources), cli.console)
    say(notes, "Note", "yellow", cli.console)
    say([f"{place}: {', '.join(list(files)[:6])}"], "Wrote", "bold", cli.console)
    then = f"edit task.py, then: flopsmith check --task {shlex.quote(str(place.absolute()))}"
    say([then], "Next", "bold", cli.console)
    if cli.as_json:
        found = {"folder": str(place), "files": list(files), "notes": notes, "calls": calls}
        print(json.dumps(found))


def _require_absent(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if os.path.lexists(path):
            raise UsageError(f"{path} exists, and would be overwritten. Name a new folder.")
