"""What the terminal shows when a run ends, or stops to wait."""

import shlex
import shutil
import sys
from pathlib import Path

from rich.console import Console

from flopsmith.profiler.units import time_text
from flopsmith.report.result import PAGE, Result, Translation
from flopsmith.report.text import ratio_text
from flopsmith.report.verdict import say, show_caveats, speed_table


def resume_command(folder: Path) -> str:
    return _command("run", "--resume", str(_shortened(folder)))


def show_summary(result: Result, folder: Path, optimized: bool, console: Console) -> None:
    folder = _shortened(folder)
    console.print()
    if result.status == "waiting":
        show_page(folder, console)
        say((str(folder / each) for each in result.waiting_for), "Prompt", "bold", console)
        count = len(result.waiting_for)
        label = f"Give {'it' if count == 1 else 'each'} to a model, save the answer, and run"
        say([resume_command(folder) + " --reply FILE" * count], label, "bold", console)
        return
    best = result.best
    if best.verdict.speed:
        name = "best (the start)" if best.is_start else "best"
        console.print(speed_table(best.verdict.speed, name, result.starts_from_eager))
    show_caveats(best.verdict, console)
    say(result.notes, "Note", "yellow", console)
    say(filter(None, [best.tuning]), "Tuned", "bold", console)
    say([f"{result.stopped}."], "Stopped", "bold", console)
    if result.usage.tokens or result.usage.dollars is None:
        say([str(result.usage)], "Spent", "bold", console)
    show_page(folder, console)
    label = "Best kernel"
    if best.is_start:
        label = "Nothing faster was found. The start" if optimized else "Triton kernel"
    say([str(folder / best.file)], label, "bold", console)
    if result.translation:
        _show_translation(result.translation, folder, console)


def show_page(folder: Path, console: Console) -> None:
    folder = _shortened(folder)
    if (folder / PAGE).is_file():
        say([str(folder / PAGE)], "Report", "bold", console)
    else:
        again = _command("report", str(folder))
        say([f"{PAGE} could not be written. To try again: {again}"], "Note", "yellow", console)


def _show_translation(translation: Translation, folder: Path, console: Console) -> None:
    verdict, outcome = translation.verdict, "compiled, not run"
    if speed := verdict.speed:
        over_triton = ratio_text(speed.gain)
        outcome = f"correct, {time_text(speed.time_us)} {speed.basis}, {over_triton} over Triton"
    sanitizer = ", clean under compute-sanitizer" * verdict.sanitized
    say([f"{folder / translation.file} ({outcome}{sanitizer})"], "Translation", "bold", console)
    show_caveats(verdict, console)


def _command(*words: str) -> str:
    """One that can be pasted, also after `make run`, which activates no environment."""
    python = [] if shutil.which("flopsmith") else [str(_shortened(Path(sys.executable))), "-m"]
    return shlex.join([*python, "flopsmith", *words])


def _shortened(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
