"""The verdict on a whole step, with winners applied to the model: what is asked and answered."""

from dataclasses import dataclass, field, replace
from typing import Literal

from flopsmith.protocol.channel import Request
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.model import AppRequest, Setting


@dataclass(frozen=True)
class RegionWinner:
    """A kernel that is to replace a region."""

    name: str
    """The region's."""
    files: dict[str, str]
    """Of the region's task folder, with `task.py` and `binding.py`."""
    source: str


@dataclass(frozen=True)
class RegionCalls:
    """How often a region's winner ran in the checked steps, and how often a call fell back."""

    winner: int = 0
    original: int = 0
    timed: int | None = None
    """The winner's calls in one step under the timed setting. None if nothing was timed."""


@dataclass(frozen=True)
class StepAccuracy:
    """The tensor whose error is the largest, next to the original's own error in it."""

    tensor: str
    ratio: float
    reference: str
    """The dtype in which the reference was computed."""
    tensors: int
    steps: int


@dataclass(frozen=True)
class StepEstimate:
    """What the scan lets one expect of a step. The times serve only with no GPU."""

    peer_us: float
    """Under the best PyTorch setting."""
    time_us: float
    """With the module's regions at their winners' times."""
    best_us: float | None = None
    """Likewise for the best module so far."""
    peak_bytes: int = 0
    """The most GPU memory that any setting took. It decides how many models are held at once."""


@dataclass(frozen=True)
class StepTime:
    """One contender's part in a benchmark of whole steps."""

    setting: Setting
    turns_us: list[float]
    """The wall time a step, in each turn."""
    is_host_bound: bool
    peak_bytes: int | None


@dataclass(frozen=True)
class StepEvaluation:
    correct: bool | None
    failure: Failure | None = None
    accuracy: StepAccuracy | None = None
    calls: dict[str, RegionCalls] = field(default_factory=dict)
    times: dict[str, StepTime] = field(default_factory=dict)
    """By contender, with the peer as the start. The best is left out if memory is short."""
    unchecked: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class JudgeStep(AppRequest[StepEvaluation]):
    setting: Setting
    """The best PyTorch setting."""
    module: str
    best: str | None
    timed: bool
    peak_bytes: int
    seconds: float
    """For one process to build the app, compile it and make its checked steps."""


# ---- Between the referee and its runners ----

Way = Literal["plain", "original", "wide", "ties", "watched"]
"""How steps are made. `plain` is as they are timed, and the others are eager, with hooks.

`original` has no winner, and `watched` has them. `wide` computes in the next wider dtype, and
`ties` decides each near tie of a top-k the other way.
"""


@dataclass(frozen=True)
class Sketch:
    """What is compared of one tensor."""

    name: str
    layout: str
    """Its shape and dtype."""
    is_float: bool
    size: int
    """How many of the trajectory's numbers are its own."""
    extremes: int = 0
    """How many of its elements are NaN, infinite or as large as a mask's. They count as zero."""


@dataclass(frozen=True)
class Trajectory:
    """The steps of a newly built app. The sketches' numbers lie in the arena, in float64."""

    steps: list[list[Sketch]]
    precision: str
    """The narrowest dtype that the model computes in."""
    choices: list[list[int]]
    """The indices that the step chose outside its model, such as the tokens that it sampled."""
    model_calls: int
    """In one step."""
    has_top_k: bool
    peak_bytes: int | None
    calls: dict[str, RegionCalls]


@dataclass(frozen=True)
class RunSteps(Request[Trajectory]):
    """Builds the app anew, on weights and inputs that `seed` varies, and makes its steps."""

    entry: str
    seed: int
    way: Way
    steps: int
    steps_with_state: int
    """Instead, if the first step changes a cache or any other tensor that the app holds."""
    setting: Setting = field(default_factory=Setting)
    """An eager way only tells the app that it is compiled or captured so, if that asks."""
    module: str | None = None
    precision: str = "float32"
    choices: list[list[int]] = field(default_factory=list)
    """The original's, which it follows, so that one other token does not part their ways."""
    seconds: float | None = None
    """After so long it begins no further step."""

    def following(self, original: Trajectory) -> "RunSteps":
        steps = len(original.steps)
        settled = replace(self, precision=original.precision, choices=original.choices)
        return replace(settled, steps=steps, steps_with_state=steps)


@dataclass(frozen=True)
class MoreSteps(Request[float]):
    """Makes more steps and waits for the GPU. Answers the share of the time that the host took."""

    steps: int
    goes_back: bool = False
    """First, to where the checked steps left the app's counters and its Python state."""
