"""One verdict in the terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from flopsmith.judge.verdict import Ratio, Speed, Verdict
from flopsmith.profiler.units import time_text
from flopsmith.report.result import Device
from flopsmith.report.text import printable, ratio_text
from flopsmith.sandbox.interface import Isolation


def show_subject(task: str, device: Device, isolation: Isolation, console: Console) -> None:
    show_first_line([task, f"device: {device}", f"sandbox: {isolation}"], isolation.gaps, console)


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
        say([f"{accuracy.calls} calls; worst error {error}, of 3."], "Correct", "green", console)
    else:
        console.print(Text("Compiled, but not run.", style="yellow"))
    if verdict.speed:
        console.print(speed_table(verdict.speed, "this kernel", starts_from_eager))
    show_caveats(verdict, console)


def show_caveats(verdict: Verdict, console: Console) -> None:
    if (speed := verdict.speed) and speed.library_share is not None:
        share = f"{speed.library_share:.0%} of its {speed.basis} time is in PyTorch's own kernels."
        say([share], "Library calls", "bold", console)
    say(verdict.warnings, "Warning", "yellow", console)
    say(verdict.unchecked, "Unchecked", "dim", console)


def speed_table(speed: Speed, name: str, starts_from_eager: bool = False) -> Table:
    measured = speed.basis == "measured"
    caption = (
        "Measured device time, with 95% intervals." if measured else "Estimated, not measured."
    )
    if speed.host_us is not None:
        caption += f" Host: {time_text(speed.host_us)} a call."
    ratios: dict[str, Ratio] = {"over eager" if starts_from_eager else "over start": speed}
    times = {"eager PyTorch (the start)" if starts_from_eager else "start": speed.start_us}
    if speed.torch_us is not None and not starts_from_eager:
        times["PyTorch"] = speed.torch_us
    if speed.over_torch and not starts_from_eager:
        ratios["over PyTorch"] = speed.over_torch
    headers = (f"{speed.basis} time", *ratios)
    # On a narrow terminal a cell wraps: cut short, a figure would be another figure.
    columns = (Column(header, justify="right", overflow="fold") for header in headers)
    table = Table(Column(overflow="fold"), *columns, caption=caption, caption_justify="left")
    table.box, table.show_edge, table.pad_edge = box.SIMPLE_HEAD, False, False
    for rival, time_us in times.items():
        table.add_row(rival, time_text(time_us))
    table.add_row(name, time_text(speed.time_us), *map(ratio_text, ratios.values()), style="bold")
    return table


def say(sentences: Iterable[str], label: str, style: str, console: Console) -> None:
    for sentence in sentences:
        console.print(Text.assemble((f"{label}: ", style), printable(sentence)), soft_wrap=True)
