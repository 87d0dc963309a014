"""What the acceleration of a model has found: its `result.json`, and the terminal's view of it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from rich.console import Console
from rich.text import Text

from flopsmith.judge.step import StepVerdict
from flopsmith.judge.verdict import Speed
from flopsmith.profiler.units import size_text, time_text
from flopsmith.protocol.model import SettingTime
from flopsmith.protocol.objective import Basis
from flopsmith.report import terminal
from flopsmith.report.result import RunDevice, Spend
from flopsmith.report.terminal import say
from flopsmith.report.text import printable, ratio_text

_MOST_ROWS = 12


class RegionOutcome(BaseModel):
    """What became of a region that was chosen."""

    name: str
    id: str
    kept: bool = False
    run: str | None = None
    """Its run folder, unless the run could not begin."""
    reason: str | None = None
    """Why it is not kept."""
    rounds: int = 0
    to_beat_us: float | None = None
    """One call, under the best PyTorch setting."""
    time_us: float | None = None
    """One call of its winner alone, if it has one."""
    timed_share: float = 1
    """How much of a call its run timed. `time_us` is scaled up from that."""
    warnings: list[str] = []
    """Of its winner's last check."""
    verdict: StepVerdict | None = None
    """On the step, when its winner was put in."""


class RegionTimes(BaseModel):
    """All of a region's calls in one step."""

    name: str
    id: str
    calls: int
    floor_us: float
    before_us: float
    after_us: float | None = None
    """None inside a region that is replaced, and if none is."""
    after_basis: Basis = "estimated"


class ModelResult(BaseModel):
    format: Literal[1] = 1
    run: str
    """The name of its folder."""
    app: str
    model: str
    device: RunDevice
    status: Literal["running", "waiting", "done"]
    stopped: str | None = None
    waiting_for: list[str] = []
    setting: str
    """The best PyTorch setting, which is the start of `speed`."""
    settings: list[SettingTime]
    floor_us: float
    speed: Speed
    """Of the step with the module applied, in wall time. 1 if nothing is kept."""
    verdict: StepVerdict | None = None
    module: str | None = None
    """The file with `apply(model)`. None if nothing is kept."""
    test: str | None = None
    regions: list[RegionOutcome]
    times: list[RegionTimes]
    usage: Spend
    seconds: float
    notes: list[str] = []

    @property
    def headline(self) -> str:
        speed, peer = self.speed, f"the best PyTorch setting ({self.setting})"
        if self.module is None:
            when = "was found" if self.status == "done" else "is kept so far"
            time = f"{time_text(speed.start_us)} a step, {speed.basis}"
            return f"Nothing faster than {peer} {when}: {time}."
        times = f"{time_text(speed.time_us)} a step against {time_text(speed.start_us)}"
        return f"{ratio_text(speed)} over {peer}: {times}, {speed.basis}."

    def mark(self, times: RegionTimes) -> str:
        """Goes before an estimate among measured times."""
        return "~" * (times.after_us is not None and times.after_basis != self.speed.basis)

    @property
    def evidence(self) -> Iterator[tuple[str, str]]:
        """What the verdict on the step shows, each with its label."""
        if (verdict := self.verdict) is None:
            return
        if error := verdict.accuracy:
            compared = (
                f"{error.tensors} tensors over {error.steps} steps, against {error.reference}"
            )
            worst = f"At worst the error is {error.ratio:.2f}x the original's, in {error.tensor}"
            yield "Correct", f"{compared}. {worst}."
        for region, calls in verdict.calls.items():
            counts = f"{calls.winner} calls ran its winner, and {calls.original} fell back"
            yield "In use", f"{region}: {counts}."
        if verdict.setting and verdict.setting != self.setting:
            yield "Setting", f"The step has that time under {verdict.setting}."
        if verdict.peak_bytes and verdict.peer_peak_bytes:
            peaks = size_text(verdict.peak_bytes), size_text(verdict.peer_peak_bytes)
            yield "Peak memory", "{} against {}.".format(*peaks)
        for kept in (region for region in self.regions if region.kept):
            yield from (("Warning", f"{kept.id}: {warning}") for warning in kept.warnings)
        yield from (("Unchecked", gap) for gap in verdict.unchecked)


def show_event(console: Console, event: dict[str, Any]) -> None:
    """Shows the model's own events, and the milestones of its regions' runs."""
    if "region" in event and event["event"] != "judged":
        if event["event"] != "started":
            terminal.show_task_event(console, event["region"], event)
        return
    match event["event"]:
        case "started":
            named = [f"{name}: {event[name]}" for name in ("model", "device", "sandbox")]
            terminal.show_first_line([event["app"], *named], event["gaps"], console)
        case "working":
            console.print(Text(printable(event["text"]), style="dim"), soft_wrap=True)
        case "notice":
            say([event["text"]], "Note", "yellow", console)
        case "scanned" | "chosen" | "judged":
            say([_milestone(event)], event["event"].capitalize(), "bold", console)


def show_app_event(console: Console, app: str, event: dict[str, Any]) -> None:
    """Shows only the milestones, as several apps of a benchmark may speak at once."""
    if event["event"] in ("scanned", "chosen", "judged"):
        say([_milestone(event)], f"{app}, {event['event']}", "bold", console)
    elif "region" not in event:
        terminal.show_task_event(console, app, event)
    elif event["event"] != "started":
        terminal.show_task_event(console, f"{app}, {event['region']}", event)


def _milestone(event: dict[str, Any]) -> str:
    if event["event"] == "scanned":
        return f"{time_text(event['time_us'])} a step, {event['basis']}, under {event['setting']}"
    if event["event"] == "chosen":
        gains = event["regions"].items()
        return ", ".join(f"{name} (up to {time_text(gain)} a step)" for name, gain in gains)
    if event["kept"]:
        return f"{event['region']} is kept, and the step is at {event['speedup']:.2f}x"
    return f"{event['region']} is dropped: {event['reason']}"


def show_summary(result: ModelResult, folder: Path, console: Console) -> None:
    folder = terminal.from_here(folder)
    console.print()
    if result.module:
        _show_times(result, console)
    for region in result.regions:
        if region.kept and region.time_us and region.to_beat_us:
            times = f"{time_text(region.time_us)} a call against {time_text(region.to_beat_us)}"
            if region.timed_share < 1:
                times += f", scaled up from {region.timed_share:.0%} of its size"
            say([f"{region.id}, {times}"], "Kept", "green", console)
        elif region.reason and result.status == "done":
            say([f"{region.id}: {region.reason}"], "Not kept", "yellow", console)
    for label, text in result.evidence:
        say([text], label, "bold", console)
    say(result.notes, "Note", "yellow", console)
    if result.stopped:
        say([f"{result.stopped}."], "Stopped", "bold", console)
    if result.usage.tokens or result.usage.dollars is None:
        say([str(result.usage)], "Spent", "bold", console)
    terminal.show_page(folder, console)
    if result.module or result.status == "done":
        console.print(Text(printable(result.headline), style="bold"), soft_wrap=True)
    if result.module and result.test:
        use = f"from {Path(result.module).stem} import apply; apply(model)"
        say([f"{folder / result.module} ({use})"], "Module", "bold", console)
        say([str(folder / result.test)], "Its test", "bold", console)
    terminal.show_prompts(result.waiting_for, folder, "accelerate", console)


def _show_times(result: ModelResult, console: Console) -> None:
    speed = result.speed
    caption = f"{speed.basis.capitalize()} time a step. Regions may lie inside one another."
    caption += " ~: estimated." * any(map(result.mark, result.times[:_MOST_ROWS]))
    table = terminal.figures_table("region", ["calls", "floor", "before", "after"], caption)
    for times in result.times[:_MOST_ROWS]:
        after = "-" if times.after_us is None else result.mark(times) + time_text(times.after_us)
        before = map(time_text, (times.floor_us, times.before_us))
        table.add_row(Text(printable(times.id)), str(times.calls), *before, after)
    whole = map(time_text, (result.floor_us, speed.start_us, speed.time_us))
    table.add_row("the whole step", "", *whole, style="bold")
    console.print(table)
    console.print()
