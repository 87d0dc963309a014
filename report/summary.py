"""What the terminal shows when a run ends, or stops to wait."""

import shlex
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from flopsmith.report.result import Result
from flopsmith.report.verdict import say, show_caveats, speed_table


def show_summary(result: Result, folder: Path, console: Console) -> None:
    with suppress(ValueError):
        folder = folder.relative_to(Path.cwd())
    console.print()
    if result.status == "waiting":
        say((str(folder / each) for each in result.waiting_for), "Prompt", "bold", console)
        replies = " --reply FILE" * len(result.waiting_for)
        command = f"flopsmith run --resume {shlex.quote(str(folder))}{replies}"
        say([command], "Give it to a model, save the answer, and run", "bold", console)
        return
    best = result.best
    is_start = best.attempt == 0 and best.tuning is None
    if best.verdict.speed:
        console.print(speed_table(best.verdict.speed, "best (the start)" if is_start else "best"))
    show_caveats(best.verdict, console)
    say(result.notes, "Note", "yellow", console)
    say(filter(None, [best.tuning]), "Tuned at the end", "bold", console)
    say([f"{result.stopped}."], "Stopped", "bold", console)
    if result.usage.tokens or result.usage.dollars is None:
        say([str(result.usage)], "Spent", "bold", console)
    label = "Nothing faster was found. The start" if is_start else "Best kernel"
    say([str(folder / best.file)], label, "bold", console)
