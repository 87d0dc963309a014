"""Timed calls, from a runner's trace to each contender's measurement at each workload."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from flopsmith.protocol.launches import StepMemory

CANDIDATE, START, BEST, EAGER, COMPILED = "candidate", "start", "best", "eager", "compiled"
"""The contenders' names. Each compile by `torch.compile` goes by "compiled NUMBER: SETTING"."""


@dataclass(frozen=True)
class Sample:
    """One timed call."""

    span_us: float
    """From the start of its first piece of device work to the end of its last."""
    gaps_us: list[float]
    """The stretches within the span in which the GPU was idle."""
    copies: int = 0
    """How many of its pieces are memcpys or memsets."""

    def __post_init__(self) -> None:
        if (
            min([self.copies, *self.gaps_us]) < 0
            or not sum(self.gaps_us) <= self.span_us < math.inf
        ):
            raise ValueError("no call takes such a time")


@dataclass(frozen=True)
class TimedCall:
    sample: Sample
    kernels: list[tuple[int, float]]
    """Its device work in order: an index into `Trace.names`, and the microseconds."""


@dataclass(frozen=True)
class Trace:
    """The calls that one process timed in a row."""

    source: Literal["trace", "events", "lost"]
    """`events` know no kernels. `lost` has no calls: the GPU's trace lacked some of its records."""
    calls: list[TimedCall]
    names: list[str] = field(default_factory=list)
    own: list[str] = field(default_factory=list)
    """The names of the kernels that were compiled from the contender's own source."""

    def __post_init__(self) -> None:
        for call in self.calls:
            if not all(0 <= at < len(self.names) and 0 <= us < math.inf for at, us in call.kernels):
                raise ValueError("no such kernel")

    def names_in(self, call: TimedCall) -> list[str]:
        return [self.names[index] for index, _ in call.kernels]


@dataclass(frozen=True)
class TracedKernel:
    """One piece of device work in a timed call."""

    name: str
    time_us: float


@dataclass(frozen=True)
class Measurement:
    """One contender at one workload."""

    turns: list[list[Sample]]
    """The samples of a turn share their buffers and the card's state, so they count as one."""
    kernels: list[TracedKernel] = field(default_factory=list)
    """The usual sequence of a call, each with its median time."""
    library_us: float = 0
    """The part of that in kernels that are not its own."""
    host_turns_us: list[list[float]] = field(default_factory=list)
    """For each process that it was timed in, the median of each turn of calls in a row."""

    @property
    def host_us(self) -> float | None:
        return statistics.median(chain(*self.host_turns_us)) if self.host_turns_us else None


@dataclass(frozen=True)
class StepReport:
    """What tells the two passes of one contender's training step apart, and its memory."""

    forward_kernels: list[str] | None
    """The device work of its forward pass alone, in order. None with no GPU trace."""
    memory: StepMemory


@dataclass(frozen=True)
class Benchmark:
    """All contenders at one workload, by name."""

    contenders: dict[str, Measurement]
    stress: dict[str, dict[str, Measurement]] = field(default_factory=dict)
    """A would-be winner and the start on larger and more peaked data, by the kind of data."""
    steps: dict[str, StepReport] = field(default_factory=dict)
    """In training mode, of the candidate and the start."""
