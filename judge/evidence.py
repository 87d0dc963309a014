"""What a kernel launches at the BENCH shapes, found by compiling it and running nothing."""

from pydantic import BaseModel

from flopsmith.judge.verdict import Failure


class Launch(BaseModel):
    name: str
    line: int | None
    """Of the launch statement, in the candidate's file."""
    grid: tuple[int, int, int]
    constants: dict[str, int | float | bool | str | None]
    """The `tl.constexpr` arguments, by name."""
    options: dict[str, int]
    """`num_warps`, `num_stages` and the AMD launch options, as compiled."""
    registers: int
    spills: int
    shared_bytes: int
    has_dot: bool
    stored_bytes: int
    """Counted stores and atomics of the whole grid."""


class Survey(BaseModel):
    launches: list[Launch] = []
    failure: Failure | None = None
    """It does not compile for the target, or does not fit the card."""
    gap: str | None = None
    """Why the launches could not be captured or counted, when that is no fault of the kernel."""
