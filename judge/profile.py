"""Where a kernel's time goes."""

from typing import Literal

from pydantic import BaseModel

from flopsmith.judge.verdict import Basis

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
]


class Finding(BaseModel):
    """One reason why a kernel is not at the floor."""

    bottleneck: Bottleneck
    line: int | None
    evidence: str
    technique: str
    advice: str
    gain: float
    """The speedup to expect from the fix: an estimate, never past the floor."""


class KernelProfile(BaseModel):
    name: str
    registers: int
    spills: int
    shared_bytes: int
    occupancy: float
    """Resident waves as a share of the card's maximum."""
    time_us: float


class Profile(BaseModel):
    basis: Basis
    kernels: list[KernelProfile]
    launches: int
    bytes_moved: int
    bytes_needed: int
    bound: Literal["memory", "compute", "launch"]
    time_us: float
    floor_us: float
    at_floor: bool
    """Within 5% of the floor and, where that was measured, no slower than PyTorch."""
    findings: list[Finding]
    """The largest expected gain first."""
    notes: list[str] = []

    def as_text(self) -> str:
        """A few chosen figures and the diagnosis, for a model or a terminal."""
        return self.model_dump_json()
