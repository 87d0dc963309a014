"""What a run and a benchmark have found: `result.json`, and the benchmark's table."""

import statistics
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from flopsmith.agents.attempt import Attempt, Usage
from flopsmith.judge.interface import TaskJudge
from flopsmith.judge.model import AppJudge
from flopsmith.judge.verdict import Ratio, Speed, Verdict
from flopsmith.report.text import printable, ratio_text

PAGE = "report.html"


class Spend(Usage):
    dollars: float | None = 0.0
    """At list prices. None when a model's price is unknown."""

    @classmethod
    def total(cls, parts: "list[Spend]") -> "Spend":
        prices = [part.dollars for part in parts]
        return cls(
            input_tokens=sum(part.input_tokens for part in parts),
            output_tokens=sum(part.output_tokens for part in parts),
            dollars=None if None in prices else sum(filter(None, prices)),
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __str__(self) -> str:
        if self.dollars is None:
            return f"{self.tokens:,} tokens, cost unknown"
        price = "under $0.01" if 0 < self.dollars < 0.01 else f"about ${self.dollars:.2f}"
        return f"{self.tokens:,} tokens, {price}"


class RunDevice(BaseModel):
    """The card and the versions that verdicts hold for."""

    name: str
    target: str
    present: bool
    """If not, every time is an estimate."""
    torch: str
    triton: str

    @classmethod
    def of(cls, judge: TaskJudge | AppJudge) -> "RunDevice":
        card = judge.card
        return cls(
            name=card.name,
            target=card.target,
            present=judge.has_gpu,
            torch=judge.machine.torch,
            triton=judge.machine.triton,
        )

    def __str__(self) -> str:
        if self.present:
            return f"{self.name} ({self.target})"
        return f"no GPU, so times are estimates for {self.name} ({self.target})"


class Best(BaseModel):
    file: str
    verdict: Verdict
    attempt: int
    """Where it comes from; 0 is the starting kernel."""
    tuning: str | None = None
    """What the searches that are no part of an attempt changed in it."""

    @property
    def is_start(self) -> bool:
        return self.attempt == 0 and self.tuning is None


class Translation(BaseModel):
    file: str
    verdict: Verdict
    """`speed.over_best` is over the best Triton kernel, and null if that is the start."""
    attempt: int


class Result(BaseModel):
    format: Literal[1] = 1
    run: str
    """The name that the run folder was given."""
    task: str
    model: str
    device: RunDevice
    starts_from_eager: bool = False
    """The start is the PyTorch reference itself, so every speedup is over eager PyTorch."""
    status: Literal["running", "waiting", "done"]
    """Only when `done` has the best kernel been confirmed in a fresh process."""
    stopped: str | None = None
    waiting_for: list[str] = []
    """The prompts that need a reply."""
    best: Best
    translation: Translation | None = None
    """It never takes the place of `best`."""
    attempts: list[Attempt]
    usage: Spend
    notes: list[str] = []


_HEADER = (
    *("task", "start", "ours", "eager", "compiled", "floor"),
    *("speedup", "rounds", "tokens", "seconds"),
)


class BenchRow(BaseModel):
    task: str
    error: str | None = None
    """Why it has no time at all."""
    device: RunDevice | None = None
    speed: Speed | None = None
    """Of the best kernel, which is the start if nothing beat it."""
    floor_us: float | None = None
    rounds: int = 0
    usage: Spend = Spend()
    seconds: float = 0
    """Of the run, with its wait for `torch.compile`."""
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def over_peer(self) -> Ratio | None:
        """Over the faster of eager PyTorch and torch.compile."""
        ratios = (
            filter(None, (self.speed.over_torch, self.speed.over_compiled)) if self.speed else ()
        )
        return min(ratios, key=lambda ratio: ratio.speedup, default=None)


class BenchTable(BaseModel):
    """One row a task, against the better of eager PyTorch and torch.compile."""

    format: Literal[1] = 1
    model: str
    has_apps: bool = Field(default=False, exclude_if=lambda has_apps: not has_apps)
    """Each row is a whole model, and its `compiled` time that of the best PyTorch setting."""
    rows: list[BenchRow]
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
        if self.has_apps:  # A model's start is its peer.
            cells[0][4] = "best setting"
            cells = [[row[0], *row[2:]] for row in cells]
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
        measured = all(device.present for device in devices)
        peer = "the faster of eager and compiled" if measured else "eager PyTorch"
        peer = "the best PyTorch setting, in wall time a step" if self.has_apps else peer
        lines = [
            f"Times are µs, {'measured' if measured else 'estimated'}. Speedup is over {peer}."
        ]
        if self.geomean and self.median:
            basis = "" if measured else " (estimates)"
            lines.append(f"Geomean {self.geomean:.2f}x, median {self.median:.2f}x{basis}.")
        else:
            lines.append("There is no geomean until every task has a time.")
        machines = {f"{on}, torch {on.torch}, Triton {on.triton}": None for on in devices}
        return [*lines, f"Model: {self.model}. {'; '.join(machines)}."]


def _cells(row: BenchRow) -> list[str]:
    speed = row.speed
    times = (
        (speed.start_us, speed.time_us, speed.torch_us, speed.compiled_us) if speed else [None] * 4
    )
    figures = ["-" if time is None else f"{time:,.1f}" for time in (*times, row.floor_us)]
    spent = [str(row.rounds), f"{row.usage.tokens:,}", f"{row.seconds:.0f}"]
    return [row.task.replace("|", "/"), *figures, ratio_text(row.over_peer), *spent]
