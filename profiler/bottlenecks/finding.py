"""A bottleneck that was found, and the means to estimate a launch again without it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel

from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.techniques import Technique
from flopsmith.protocol.launches import Access, Counts, DryRun, Launch

Bottleneck = Literal[
    "unfused",
    "saved_tensors",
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


WIDEST_BITS = 128
LONG_RUN_BYTES = 1024
_STRIDED_BELOW = 0.55


@dataclass(frozen=True)
class Suspect:
    """A `Finding` whose gain is not yet known."""

    bottleneck: Bottleneck
    line: int | None
    evidence: str
    technique: Technique
    advice: str


@dataclass(frozen=True)
class Scene:
    """One counted launch, in its setting."""

    launch: Launch
    counts: Counts
    dry_run: DryRun
    setup: Setup

    @property
    def threads(self) -> int:
        return self.launch.warps * self.launch.warp_size

    def changed(self, access: Callable[[Access], Access] | None = None, **counts: Any) -> Launch:
        """The launch with other counts, and with each access passed through `access`."""
        if access:
            counts["accesses"] = list(map(access, self.counts.accesses))
        return replace(self.launch, counts=replace(self.counts, **counts))

    def serial_work(self, factor: float) -> dict[str, Any]:
        """The counts that say how long one program runs, scaled."""
        return {
            "waits": max(self.counts.waits * factor, min(self.counts.waits, 1)),
            "pipelined_waits": self.counts.pipelined_waits * factor,
            "loop_trips": self.counts.loop_trips * factor,
        }


Rule = Callable[[Scene], tuple[Suspect, Launch] | None]
"""Returns what it suspects, and the launch as it would be without that."""


def regridded(launch: Launch, programs: float, **changes: Any) -> Launch:
    return replace(launch, **{"grid": (max(round(programs), 1), 1, 1), **changes})


def scaled(access: Access, factor: float) -> Access:
    return replace(access, bytes=access.bytes * factor, sector_bytes=access.sector_bytes * factor)


def coalesced(access: Access) -> Access:
    return replace(
        access, sector_bytes=access.bytes, run_bytes=LONG_RUN_BYTES, width_bits=WIDEST_BITS
    )


def is_strided(access: Access) -> bool:
    wasteful = access.bytes < _STRIDED_BELOW * access.sector_bytes
    return wasteful and access.stride_bytes > 0 and not access.indirect
