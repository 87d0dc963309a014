"""All that the page tells of a run."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt
from flopsmith.judge.verdict import Speed
from flopsmith.profiler.profile import Profile
from flopsmith.report.page.roof import Roof
from flopsmith.report.result import Device, Result, Spend


class Background(BaseModel):
    """What only an open judge knows. It is stored, so that the page can be written without one."""

    device: Device
    signature: str
    shapes: list[dict[str, object]]
    roof: Roof
    tuned_start: Speed | None = None
    profile: Profile | None = None
    """Of the best kernel before the closing parameter search, if the run had need of it."""


@dataclass(frozen=True)
class Entry:
    attempt: Attempt
    source: str | None = None
    """None for a refused edit, and for a file that cannot be read."""
    edited: str | None = None
    """The kernel that its author was given. Empty for a new translation."""
    spend: Spend | None = None
    is_brief: bool = False
    """A very long run has one line for each of its lesser attempts."""


@dataclass(frozen=True)
class Allowance:
    rounds: int
    minutes: float
    tokens: int
    dollars: float


@dataclass(frozen=True)
class Record:
    result: Result
    optimizes: bool
    allowance: Allowance
    seconds: float
    start: str
    best: str | None
    entries: list[Entry]
    background: Background | None = None
    bench_race: Speed | None = None
    """The only timing that has `torch.compile` in it."""
    bench_notes: list[str] = field(default_factory=list)

    @property
    def speed(self) -> Speed | None:
        return self.result.best.verdict.speed

    @property
    def start_name(self) -> str:
        return "eager PyTorch" if self.result.starts_from_eager else "the start"

    @property
    def rounds(self) -> int:
        """Of the agent that has had more: each has the whole budget."""
        return max((each.round for each in self.result.attempts), default=0)
