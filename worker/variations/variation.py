"""One change to a call, and what it takes for that call to count."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from flopsmith.protocol.domain import Feature
from flopsmith.protocol.runner import Execution
from flopsmith.worker.variations.call import Path, Size, VariedCall
from flopsmith.worker.variations.clues import Clues

Duty = Literal["required", "may raise", "optional", "guess"]
MOST_ELEMENTS = 2**21
"""In all the inputs of a varied call."""


@dataclass(frozen=True)
class Pin:
    """A trait of one argument, which a guard can hold to the values that passed."""

    path: Path
    feature: Feature | Literal["size", "tie"]
    axis: int = 0


@dataclass(frozen=True)
class Twin:
    """A call that must give the original's result too, or the original disagrees with itself."""

    call: VariedCall
    factors: tuple[float, ...] = (1.0,)
    """The twin's results, times one of these."""
    may_be_refused: bool = False
    """The original need not take it."""


@dataclass(frozen=True)
class Variation:
    topic: str
    """For the line that says what was checked."""
    phrase: str
    call: VariedCall
    pins: tuple[Pin, ...] = ()
    """What sends such calls to the original, if this one is not passed."""
    duty: Duty = "required"
    """Where a failure is no refusal, the `pins` apply. One guess of several has to pass."""
    twin: Twin | None = None
    is_structural: bool = False
    """It counts only if the original writes all its results, and reads its tensors to the end."""
    is_extreme: bool = False
    """Rounding is amplified here, so only a gross error counts."""
    may_tie: bool = False
    """Rounding makes ties of different values here, so indices in the result do not count."""
    non_finite: Literal["ignored", "absorbed", "overflow", "shown", "compared"] = "ignored"
    """Of the original's results. The call does not count if a new one is NaN, with "absorbed", or
    NaN or infinite, with "overflow". With "shown", a NaN may not vanish, and no more is asked."""
    effort: int = 1
    """Times the usual steps of the interpreter."""


Alternatives = Iterable[Variation]
"""Ways to try one thing. The first that the original takes is used."""


@dataclass(frozen=True)
class Base:
    """A call that the original takes, and all that guides its variations."""

    call: VariedCall
    execution: Execution
    """Of the original."""
    result_shapes: list[tuple[int, ...]]
    clues: Clues
    new_integers: set[int]
    """The constants of the candidate that the original lacks."""
    new_bounds: set[int]
    """Those of them that may limit a grid or choose a path."""
    timed_sizes: dict[str, int]
    is_pytorch: bool
    """PyTorch takes nearly any call, and no kernel can be asked to follow it everywhere."""
    unaltered: set[str]
    """The arguments whose values the task's DOMAIN fixes, or gives a pattern."""

    @property
    def labels(self) -> dict[int, Size]:
        """A label for each size in the call."""
        return {size: Size(label) for label, size in self.call.sizes.items()}

    @property
    def result_axes(self) -> list[tuple[Size, ...]]:
        """The shape of each result whose sizes all have a label."""
        labels = self.labels
        known = (shape for shape in self.result_shapes if labels.keys() >= set(shape))
        return [tuple(labels[size] for size in shape) for shape in known]


def name_of(path: Path) -> str:
    if path[0] == "init":
        return f"the constructor's argument `{path[2]}`"
    return f"`{path[1]}{''.join(f'[{key!r}]' for key in path[2:])}`"
