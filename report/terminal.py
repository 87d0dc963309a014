"""The terminal's views: a verdict, a profile, a run's summary, and its events as they happen.

Names, notes and messages come from models and candidates, so they are printed as plain text.
"""

import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from flopsmith.agents.attempt import Attempt
from flopsmith.formats.task import recorded_calls
from flopsmith.judge.coverage import coverage
from flopsmith.judge.interface import TaskJudge
from flopsmith.judge.verdict import Ratio, Speed, Step, Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.units import shortened, size_text, time_text
from flopsmith.profiler.wording import conclusion, finding_title, headline, pillars
from flopsmith.protocol.recording import CALLS_FILE
from flopsmith.protocol.sandbox import Isolation
from flopsmith.report.advice import advice_on
from flopsmith.report.result import PAGE, Result, RunDevice, Spend, Translation
from flopsmith.report.text import (
    ALLOWED_UNITS,
    compiled_name,
    outcome_of,
    printable,
    ratio_text,
    speed_text,
)

_STYLES = {"failed": "red", "slow": "yellow", "good": "green"}
_LONGEST_REASON = 200
_MOST_ANNOUNCED = 8
_MOST_CALLS = 16


def say(sentences: Iterable[str], label: str, style: str, console: Console) -> None:
    """Prints each sentence after the label."""
    for sentence in sentences:
        console.print(Text.assemble((f"{label}: ", style), printable(sentence)), soft_wrap=True)


def show_judge(judge: TaskJudge, isolation: Isolation, console: Console) -> None:
    parts = [judge.task.name, f"device: {RunDevice.of(judge)}", f"sandbox: {isolation}"]
    show_first_line(parts, isolation.gaps, console)
    show_calls(recorded_calls(judge.task), console)


def show_calls(counts: dict[str, int], console: Console) -> None:
    """Lists an example's calls, with the names that `--shape` takes."""
    lines = [f"{count} call{'s' * (count > 1)} of {call}" for call, count in counts.items()]
    if len(lines) > _MOST_CALLS:
        lines[_MOST_CALLS:] = [f"{len(lines) - _MOST_CALLS} more shapes, listed in {CALLS_FILE}"]
    say(lines, "Recorded", "dim", console)


def show_first_line(parts: list[str], gaps: Iterable[str], console: Console) -> None:
    console.print(Text(printable(" | ".join(parts)), style="bold"), soft_wrap=True)
    say(gaps, "Not isolated", "yellow", console)


def show_verdict(
    verdict: Verdict, source: str, console: Console, starts_from_eager: bool = False
) -> None:
    if failure := verdict.failure:
        say([failure.message], f"Refused ({failure.kind})", "red", console)
        lines = source.split("\n")
        if failure.line and 0 < failure.line <= len(lines):
            say([lines[failure.line - 1].strip()], f"  line {failure.line}", "", console)
        return
    if accuracy := verdict.accuracy:
        error = f"{accuracy.max_units:.2f} units in max norm and {accuracy.l2_units:.2f} in L2"
        text = f"{accuracy.calls} calls; worst error {error}, of {ALLOWED_UNITS}."
        say([text], "Correct", "green", console)
    else:
        console.print(Text("Compiled, but not run.", style="yellow"))
    if verdict.speed:
        _show_speed(verdict.speed, "this kernel", starts_from_eager, console)
    _show_caveats(verdict, console)


def _show_caveats(verdict: Verdict, console: Console) -> None:
    if (speed := verdict.speed) and speed.library_share is not None:
        share = f"{speed.library_share:.0%} of its {speed.basis} time is in PyTorch's own kernels."
        say([share], "Library calls", "bold", console)
    for label, text in coverage(verdict.domain):
        say([text], label, "bold", console)
    say(verdict.warnings, "Warning", "yellow", console)
    say(verdict.unchecked, "Unchecked", "dim", console)


def _show_speed(speed: Speed, name: str, starts_from_eager: bool, console: Console) -> None:
    console.print(_speed_table(speed, name, starts_from_eager))
    if speed.over_compiled:
        label = f"Over {printable(compiled_name(speed))}"
        say([f"{ratio_text(speed.over_compiled)}."], label, "bold", console)
    if len(speed.workloads) > 1:
        caption = "Above, times are the sums of these, and speedups their weighted geomeans."
        table = figures_table("shape", ["weight", "start", name, "over start"], caption)
        for at in speed.workloads:
            figures = (f"{at.weight:g}", time_text(at.start_us), time_text(at.time_us))
            style = "yellow" if at.standing == "slower" else None
            table.add_row(Text(printable(at.label)), *figures, ratio_text(at), style=style)
        console.print()
        console.print(table)
    for at in speed.workloads:
        if at.step and at.start_step:
            caption = f"The training step{f' at {printable(at.label)}' * bool(at.label)}."
            table = figures_table(
                "", ["forward", "backward", "peak memory", "saved"], Text(caption)
            )
            table.add_row("eager PyTorch" if starts_from_eager else "start", *_cells(at.start_step))
            table.add_row(name, *_cells(at.step), style="bold")
            console.print()
            console.print(table)


def _cells(step: Step) -> list[str]:
    times = ("-" if us is None else time_text(us) for us in (step.forward_us, step.backward_us))
    return [*times, size_text(step.peak_bytes), size_text(step.saved_bytes)]


def figures_table(first: str, figures: Iterable[str], caption: str | Text) -> Table:
    # On a narrow terminal a cell wraps: cut short, a figure would be another figure.
    columns = (Column(header, justify="right", overflow="fold") for header in figures)
    table = Table(Column(first, overflow="fold"), *columns, caption=caption, caption_justify="left")
    table.box, table.show_edge, table.pad_edge = box.SIMPLE_HEAD, False, False
    return table


def _speed_table(speed: Speed, name: str, starts_from_eager: bool) -> Table:
    measured = speed.basis == "measured"
    caption = (
        "Measured device time, with 95% intervals." if measured else "Estimated, not measured."
    )
    if (wall := speed.wall) and round(wall.speedup, 2) != round(speed.speedup, 2):
        times_text = f"{time_text(wall.time_us)} against {time_text(wall.rival_us)}"
        caption += f" Wall time: {times_text}, {ratio_text(wall)}."
    if speed.host_us is not None:
        caption += f" Host: {time_text(speed.host_us)} a call."
    ratios: dict[str, Ratio] = {"over eager" if starts_from_eager else "over start": speed}
    times = {"eager PyTorch (the start)" if starts_from_eager else "start": speed.start_us}
    if speed.torch_us is not None and not starts_from_eager:
        times["PyTorch"] = speed.torch_us
    if speed.over_torch and not starts_from_eager:
        ratios["over PyTorch"] = speed.over_torch
    if speed.compiled_us is not None:
        times["torch.compile"] = speed.compiled_us
    table = figures_table("", [f"{speed.basis} time", *ratios], caption)
    for rival, time_us in times.items():
        table.add_row(rival, time_text(time_us))
    table.add_row(name, time_text(speed.time_us), *map(ratio_text, ratios.values()), style="bold")
    return table


def show_profile(profile: Profile, console: Console) -> None:
    console.print(Text(printable(headline(profile)), style="bold"), end="\n\n")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, facts in pillars(profile).items():
        table.add_row(name, Text(printable("\n".join(facts))))
    table.add_row(
        "Diagnosis", Text(printable(conclusion(profile)), "green" if profile.at_floor else "")
    )
    console.print(table)
    for rank, finding in enumerate(profile.findings, start=1):
        console.print(Text(f"\n{rank}. {printable(finding_title(finding))}", style="bold yellow"))
        explanation = printable(f"{finding.evidence}\n{finding.advice}")
        console.print(Padding.indent(Text(explanation), 3))
    for note in profile.notes:
        console.print(Text(f"\nNote: {printable(note)}", style="dim"))


def resume_command(folder: Path, command: str = "run") -> str:
    return _command(command, "--resume", str(from_here(folder)))


def show_summary(result: Result, folder: Path, optimized: bool, console: Console) -> None:
    folder = from_here(folder)
    console.print()
    if result.status == "waiting":
        show_page(folder, console)
        say((str(folder / prompt) for prompt in result.waiting_for), "Prompt", "bold", console)
        count = len(result.waiting_for)
        label = f"Give {'it' if count == 1 else 'each'} to a model, save the answer, and run"
        say([resume_command(folder) + " --reply FILE" * count], label, "bold", console)
        return
    best = result.best
    if best.verdict.speed:
        name = "best (the start)" if best.is_start else "best"
        _show_speed(best.verdict.speed, name, result.starts_from_eager, console)
    _show_caveats(best.verdict, console)
    say(result.notes, "Note", "yellow", console)
    say(filter(None, [best.tuning]), "Tuned", "bold", console)
    say([f"{result.stopped}."], "Stopped", "bold", console)
    if result.usage.tokens or result.usage.dollars is None:
        say([str(result.usage)], "Spent", "bold", console)
    show_page(folder, console)
    if optimized:
        advice = advice_on(result)
        say([" ".join(advice.reasons)], advice.answer, _STYLES.get(advice.tone, "bold"), console)
    label = "Best kernel"
    if best.is_start:
        label = "Nothing faster was found. The start" if optimized else "Triton kernel"
    say([str(folder / best.file)], label, "bold", console)
    if result.translation:
        _show_translation(result.translation, folder, console)


def show_page(folder: Path, console: Console) -> None:
    folder = from_here(folder)
    if (folder / PAGE).is_file():
        say([str(folder / PAGE)], "Report", "bold", console)
    else:
        again = _command("report", str(folder))
        say([f"{PAGE} could not be written. To try again: {again}"], "Note", "yellow", console)


def show_prompts(prompts: list[str], folder: Path, command: str, console: Console) -> None:
    """Of a folder of several runs, whose replies come in one folder."""
    say((str(folder / prompt) for prompt in prompts), "Prompt", "bold", console)
    if prompts:
        label = "Save each answer under its prompt's name in one folder, and run"
        say([f"{resume_command(folder, command)} --replies FOLDER"], label, "bold", console)


def _show_translation(translation: Translation, folder: Path, console: Console) -> None:
    verdict, outcome = translation.verdict, "compiled, not run"
    if speed := verdict.speed:
        over_triton = ratio_text(speed.gain)
        outcome = f"correct, {time_text(speed.time_us)} {speed.basis}, {over_triton} over Triton"
    sanitizer = ", clean under compute-sanitizer" * verdict.sanitized
    say([f"{folder / translation.file} ({outcome}{sanitizer})"], "Translation", "bold", console)
    _show_caveats(verdict, console)


def _command(*words: str) -> str:
    """A command line that can be pasted, also after `make run`, which activates no environment."""
    python = [] if shutil.which("flopsmith") else [str(from_here(Path(sys.executable))), "-m"]
    return shlex.join([*python, "flopsmith", *words])


def from_here(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


class Progress:
    """Shows a run's events. The present step is one line that changes, or in a pipe a new line."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = console.status(Text("starting the sandbox"))
        self._spent = ""

    def __enter__(self) -> Self:
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def show(self, event: dict[str, Any]) -> None:
        console = self._console
        match event["event"]:
            case "started":
                named = [f"{name}: {event[name]}" for name in ("model", "device", "sandbox")]
                show_first_line([event["task"], *named], event["gaps"], console)
                show_calls(event.get("calls", {}), console)
                if done := event["attempts"]:
                    say([f"after {done} attempt{'s' * (done > 1)}."], "Resumed", "bold", console)
            case "working":
                step = Text(printable(event["text"]) + self._spent, style="dim")
                self._status.update(step)
                if not console.is_terminal:
                    console.print(step, soft_wrap=True)
            case "spent":
                spend = Spend.model_validate(event["usage"])
                self._spent = f" [{spend}]" if spend != Spend() else ""
            case "baseline":
                verdict = Verdict.model_validate(event["verdict"])
                speed = verdict.speed
                time = f", {time_text(speed.time_us)}, {speed.basis}" if speed else ""
                say([f"correct{time}"], "Start", "bold", console)
                say(verdict.warnings, "Warning", "yellow", console)
            case "attempt":
                self._show_attempt(Attempt.model_validate(event["attempt"]))
            case "promoted":
                console.print(Text(f"Attempt {event['attempt']} is the best so far.", "green"))
            case "notice":
                say([event["text"]], "Note", "yellow", console)

    def _show_attempt(self, attempt: Attempt) -> None:
        outcome = speed_text(attempt.verdict.speed)
        if failure := attempt.verdict.failure:
            outcome = f"{failure.kind}: {_gist(failure.message)}"
        elif attempt.verdict.correct is None:
            outcome = "compiled, not run"
        word, colour = outcome_of(attempt)
        label = f"Attempt {attempt.id}, {word}"
        say([f"{outcome}\n  {attempt.summary}"], label, _STYLES[colour], self._console)


def show_task_event(console: Console, task: str, event: dict[str, Any]) -> None:
    """Shows only the milestones, as several runs of a benchmark may speak at once."""
    match event["event"]:
        case "started":
            news = " | ".join(f"{name}: {event[name]}" for name in ("model", "device", "sandbox"))
        case "attempt":
            attempt = Attempt.model_validate(event["attempt"])
            failure = attempt.verdict.failure
            outcome = failure.kind if failure else speed_text(attempt.verdict.speed)
            news = f"attempt {attempt.id}, {outcome_of(attempt)[0]}: {outcome}"
        case "finished":
            news = event["stopped"]
        case "notice":
            news = event["text"]
        case _:
            return
    say([news], task, "bold", console)


def _gist(message: str) -> str:
    """The first line, with what follows if it announces that."""
    first, *rest = message.split("\n")
    announced = [line for line in rest if line.strip()] if first.endswith(":") else []
    if announced and ". " not in first:  # A compiler's first line says enough.
        first, announced = f"{first} {announced[0].strip()}", []
    lines = [first, *announced[:_MOST_ANNOUNCED], *["..."] * (len(announced) > _MOST_ANNOUNCED)]
    return "\n    ".join(shortened(line, _LONGEST_REASON) for line in lines)
