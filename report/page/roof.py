"""The work that a task needs, and the card's limits on it."""

from typing import Self

from pydantic import BaseModel

from flopsmith.profiler import roofline
from flopsmith.profiler.profile import build_profile
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.launches import DryRun


class Roof(BaseModel):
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
