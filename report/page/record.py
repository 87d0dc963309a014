"""All that the page tells of a run."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt
from flopsmith.judge.verdict import Speed
from flopsmith.profiler import roofline
from flopsmith.profiler.profile import Profile, build_profile
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.launches import DryRun
from flopsmith.report.result import Result, RunDevice, Spend


class Roof(BaseModel):
    """The work that a task needs, and the card's limits on it."""

    bytes_needed: int
    flops: float
    """Of the matrix products. With none, the starting kernel's other arithmetic."""
    has_products: bool
    bytes_per_s: float
    flops_per_s: float
    floor_us: float
    measured: bool
    """Whether the two rates were measured on the card, or estimated from its datasheet."""

    @classmethod
    def of(cls, setup: Setup, start: DryRun) -> Self:
        work, card, ceilings = setup.work, setup.card, setup.ceilings
        products = roofline.flops_needed(work, start)
        matrix_rate = roofline.task_matrix_rate(start, card, ceilings)
        floor_of = roofline.floor_us if setup.has_gpu else roofline.least_estimate_us
        return cls(
            bytes_needed=roofline.bytes_needed(work, start),
            flops=products or build_profile(setup, start, None).vector_flops,
            has_products=bool(products),
            bytes_per_s=ceilings.bytes_per_s,
            flops_per_s=matrix_rate if products else ceilings.vector_flops,
            floor_us=floor_of(work, start, card, ceilings),
            measured=ceilings.measured,
        )

    @property
    def intensity(self) -> float:
        return self.flops / max(self.bytes_needed, 1)

    @property
    def ridge(self) -> float:
        return self.flops_per_s / self.bytes_per_s


class Background(BaseModel):
    """What only an open judge knows. It is stored, so that the page can be written without one."""

    device: RunDevice
    signature: str
    shapes: list[dict[str, object]]
    signatures: list[str] = []
    """One for each shape. Where they were not stored, `signature` is that of the first."""
    roof: Roof
    tuned_start: Speed | None = None
    profile: Profile | None = None
    """Of the best kernel before the closing parameter search, if the run had need of it."""


@dataclass(frozen=True)
class AttemptRecord:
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
    """The run's budgets."""

    rounds: int
    minutes: float
    tokens: int
    dollars: float


@dataclass(frozen=True)
class PageRecord:
    result: Result
    optimizes: bool
    allowance: Allowance
    seconds: float
    start: str
    best: str | None
    entries: list[AttemptRecord]
    file: str | None = None
    """The user's, which the task came from."""
    is_edited: bool = False
    """Whether `best` has changed since it was judged."""
    background: Background | None = None

    @property
    def speed(self) -> Speed | None:
        return self.result.best.verdict.speed

    @property
    def start_name(self) -> str:
        return "eager PyTorch" if self.result.starts_from_eager else "the original"

    @property
    def calls(self) -> list[tuple[str, str]]:
        """Each timed shape in words, with its call if that is known."""
        if (known := self.background) is None:
            return []
        shapes = (", ".join(f"{k}={v}" for k, v in shape.items()) for shape in known.shapes)
        return list(zip_longest(shapes, known.signatures or [known.signature], fillvalue=""))

    @property
    def standard(self) -> str:
        """What the winner's errors are measured against."""
        verdict = self.result.best.verdict
        if "no_float64" in verdict.codes or any("float64" in gap for gap in verdict.unchecked):
            return "the original" if self.speed is None or not self.speed.torch_us else "PyTorch"
        return "float64"

    @property
    def rounds(self) -> int:
        """Of the agent that has had more: each has the whole budget."""
        return max((attempt.round for attempt in self.result.attempts), default=0)
