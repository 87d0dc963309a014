"""A scan as it is stored, and as the terminal shows it."""

import re
import shlex
from typing import Literal

from pydantic import BaseModel, computed_field
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flopsmith.profiler.units import size_text, time_text
from flopsmith.protocol.model import Region, Setting, SettingTime
from flopsmith.report.result import RunDevice
from flopsmith.report.terminal import figures_table, say
from flopsmith.report.text import printable

_MOST_ROWS = 16
_LEAST_SHARE = 0.02
"""Of the step's time. A region over it is shown even with no headroom."""


class ScanResult(BaseModel):
    """The fields of `protocol.model.Scan`, with what was scanned and where."""

    app: str
    device: RunDevice
    basis: Literal["measured", "estimated"]
    best: Setting
    time_us: float
    floor_us: float
    outside_us: float
    settings: list[SettingTime]
    regions: list[Region]
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup_limit(self) -> float:
        """What the step would gain with every region at its floor."""
        return self.time_us / self.floor_us


class Scanned(ScanResult):
    tasks: dict[str, dict[str, str]] = {}
    """By a region's id, the files of its task."""


class ScanSummary(ScanResult):
    """What `scan.json` holds."""

    folder: str


def show_scan(scan: ScanSummary, app: str, console: Console) -> None:
    """Shows the scan and how to go on. `app` is as the user named it."""
    title = printable(f"{scan.app} | device: {scan.device}")
    console.print(Text(title, style="bold"), soft_wrap=True)
    console.print(_settings_table(scan))
    for time in scan.settings:
        say([time.problem] if time.problem else [], str(time.setting), "dim", console)
    shown = _shown(scan)
    console.print()
    console.print(_regions_table(scan, shown))
    console.print()
    gain = (
        f"{time_text(scan.time_us)}, {scan.basis}. With every region at its floor it would take "
        f"{time_text(scan.floor_us)}, so kernels can gain at most {scan.speedup_limit:.2f}x. "
        f"{scan.outside_us / scan.time_us:.0%} of the time is in no region."
    )
    say([gain], "Step", "bold", console)
    say(scan.notes, "Note", "yellow", console)
    ranked = [region for region in scan.regions if region in shown]
    for region in (region for region in ranked[:5] if region.no_task):
        say([f"{region.id}: {region.no_task}"], "No task", "dim", console)
    tasks = [region.task for region in scan.regions if region.task]
    say([f"{scan.folder}: scan.json and {len(tasks)} task folders"], "Wrote", "bold", console)
    if tasks:
        # Not `run` on a region's task: only `accelerate` can ship its winner.
        target = [] if scan.device.present else ["--target", scan.device.target]
        say([shlex.join(["flopsmith", "accelerate", app, *target])], "Next", "bold", console)


def _settings_table(scan: ScanResult) -> Table:
    is_measured = scan.basis == "measured"
    headers = ["wall time", "peak memory", "ready after"] if is_measured else ["estimated time"]
    table = figures_table("setting", headers, "")
    for time in scan.settings:
        cells = [time_text(time.time_us) if time.time_us else "-"]
        if is_measured:
            cells += [
                size_text(time.peak_bytes) if time.peak_bytes else "-",
                f"{time.seconds:.0f} s",
            ]
        table.add_row(str(time.setting), *cells, style="bold" if time.setting == scan.best else "")
    return table


def _shown(scan: ScanResult) -> list[Region]:
    large = [region for region in scan.regions if region.time_us >= _LEAST_SHARE * scan.time_us]
    outermost = [region for region in large if not region.inside]
    ids = dict.fromkeys(region.id for region in (*outermost, *large, *scan.regions[:5]))
    return [region for region in scan.regions if region.id in list(ids)[:_MOST_ROWS]]


def _regions_table(scan: ScanResult, shown: list[Region]) -> Table:
    caption = f"One step of {scan.best}. A region includes those indented under it. "
    caption += "Its gain is the share of the step that lies above its floor."
    if any(region.basis == "share" for region in shown):
        caption += " ~: a fused kernel's time is shared out by its operators' eager times."
    if len(shown) < len(scan.regions):
        caption += f" scan.json has {len(scan.regions) - len(shown)} more."
    headers = ["rank", "calls", "time", "floor", "limit", "gain"]
    table = figures_table("region", headers, Text(caption))
    table.padding = (0, 0, 0, 1)
    for column in table.columns[1:]:
        column.no_wrap = True
    parents = {region.id: _parent(region, shown) for region in shown}

    def add_rows(parent: str | None, depth: int) -> None:
        for region in (region for region in shown if parents[region.id] == parent):
            table.add_row(
                Text.assemble("  " * depth, printable(region.id), (_place(region, scan), "dim")),
                str(scan.regions.index(region) + 1),
                f"{region.calls:,}",
                "~" * (region.basis == "share") + time_text(region.time_us),
                time_text(region.floor_us),
                region.limit,
                f"{region.headroom_us / scan.time_us:.0%}",
            )
            add_rows(region.id, depth + 1)

    add_rows(None, 0)
    return table


def _parent(region: Region, shown: list[Region]) -> str | None:
    """The innermost of the regions that hold all its calls."""
    holders = [other for other in shown if region.inside.get(other.id) == region.calls]
    outer = (other for other in holders if region.id not in other.inside)
    innermost = max(outer, key=lambda other: len(other.inside), default=None)
    return innermost.id if innermost else None


def _place(region: Region, scan: ScanResult) -> str:
    """Its name alone does not tell one Linear from another."""
    if sum(other.name == region.name for other in scan.regions) == 1 or ":" in region.where:
        return ""
    last_name = re.search(r"[^.]*(\.[\d*]+)*$", region.where.split(", ")[0])
    return printable(f" {last_name[0]}") if last_name else ""
