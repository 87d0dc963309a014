"""A benchmark's table: one row a task, against the better of eager PyTorch and torch.compile."""

import statistics
from typing import Literal

from pydantic import BaseModel, computed_field

from flopsmith.judge.verdict import Ratio, Speed
from flopsmith.report.result import Device, Spend
from flopsmith.report.text import printable, ratio_text

_HEADER = (
    *("task", "start", "ours", "eager", "compiled", "floor"),
    *("speedup", "rounds", "tokens", "seconds"),
)


class Row(BaseModel):
    task: str
    error: str | None = None
    """Why it has no time at all."""
    device: Device | None = None
    speed: Speed | None = None
    """Of the best kernel, which is the start if nothing beat it."""
    floor_us: float | None = None
    rounds: int = 0
    usage: Spend = Spend()
    seconds: float = 0
    """Of the run, without the timing of the peers."""
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def over_peer(self) -> Ratio | None:
        """Over the faster of eager PyTorch and torch.compile."""
        ratios = (
            filter(None, (self.speed.over_torch, self.speed.over_compiled)) if self.speed else ()
        )
        return min(ratios, key=lambda each: each.speedup, default=None)


class Table(BaseModel):
    format: Literal[1] = 1
    model: str
    rows: list[Row]
    waiting_for: list[str] = []
    """The prompts that need a reply. Their tasks have no row yet."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def geomean(self) -> float | None:
        """None unless every task has a time: leaving one out would flatter the rest."""
        return statistics.geometric_mean(self._speedups()) if self._speedups() else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float | None:
        return statistics.median(self._speedups()) if self._speedups() else None

    def as_markdown(self) -> str:
        cells = [list(_HEADER), *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
        notes = [
            f"- {row.task}: {note}" for row in self.rows for note in (row.error, *row.notes) if note
        ]
        return printable("\n".join([*lines, "", *self._footer(), *notes])) + "\n"

    def _speedups(self) -> list[float]:
        ratios = [row.over_peer.speedup for row in self.rows if row.over_peer]
        return ratios if len(ratios) == len(self.rows) and not self.waiting_for else []

    def _footer(self) -> list[str]:
        devices = [row.device for row in self.rows if row.device]
        if not devices:
            return ["No task has a time.", f"Model: {self.model}."]
        measured = all(each.present for each in devices)
        peer = "the faster of eager and compiled" if measured else "eager PyTorch"
        lines = [
            f"Times are µs, {'measured' if measured else 'estimated'}. Speedup is over {peer}."
        ]
        if self.geomean and self.median:
            basis = "" if measured else " (estimates)"
            lines.append(f"Geomean {self.geomean:.2f}x, median {self.median:.2f}x{basis}.")
        else:
            lines.append("There is no geomean until every task has a time.")
        machines = {f"{each}, torch {each.torch}, Triton {each.triton}": None for each in devices}
        return [*lines, f"Model: {self.model}. {'; '.join(machines)}."]


def _cells(row: Row) -> list[str]:
    speed = row.speed
    times = (
        (speed.start_us, speed.time_us, speed.torch_us, speed.compiled_us) if speed else [None] * 4
    )
    figures = ["-" if each is None else f"{each:,.1f}" for each in (*times, row.floor_us)]
    spent = [str(row.rounds), f"{row.usage.tokens:,}", f"{row.seconds:.0f}"]
    return [row.task.replace("|", "/"), *figures, ratio_text(row.over_peer), *spent]
