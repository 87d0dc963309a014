"""One reason why a kernel is not at the floor."""

from typing import Literal

from pydantic import BaseModel

Bottleneck = Literal[
    "unfused",
    "passes",
    "strided",
    "narrow_loads",
    "spills",
    "idle_matrix_unit",
    "small_tiles",
    "small_grid",
    "launch_overhead",
    "low_occupancy",
    "unpipelined",
    "atomics",
    "arithmetic",
]


class Finding(BaseModel):
    bottleneck: Bottleneck
    line: int | None
    evidence: str
    technique: str
    advice: str
    gain: float
    """The speedup to expect from the fix: an estimate, never past the floor."""
