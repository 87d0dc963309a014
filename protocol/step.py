"""The verdict on a whole step, with winners applied to the model: what is asked and answered."""

from dataclasses import dataclass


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
    """With no GPU, the estimated microseconds of a step."""

    peer_us: float
    """Under the best PyTorch setting."""
    time_us: float
    """With the module's regions at their winners' times."""
    best_us: float | None = None
    """Likewise for the best module so far."""
