"""The calls for which a kernel was checked against the user's function.

The export's guards are written from this: a call outside it runs the original.
"""

from dataclasses import dataclass, field
from typing import Literal

Feature = Literal["dtype", "rank", "contiguous", "value", "range"]
Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class Condition:
    """What one argument must be like."""

    function: str
    """As the task names it, such as `rms_norm` or `Norm.apply`."""
    argument: int | str
    """Its position in the call, or its keyword."""
    feature: Feature
    allowed: list[Scalar]
    """Dtypes such as "float16", ranks, `[True]` for contiguous, values, or a range's two ends."""


@dataclass(frozen=True)
class SizeLimit:
    """The most that a product of sizes may be."""

    function: str
    factors: list[tuple[int | str, int | None]]
    """An argument and one of its axes. With None, the elements that its strides reach across."""
    most: int


@dataclass(frozen=True)
class Domain:
    checked: list[str] = field(default_factory=list)
    """What was varied, as phrases for the user."""
    conditions: list[Condition] = field(default_factory=list)
    limits: list[SizeLimit] = field(default_factory=list)
