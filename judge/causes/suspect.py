"""A cause is judged by estimating the kernel again without it. These are the means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flopsmith.judge.evidence import Access, Counts, Launch, Survey
from flopsmith.judge.finding import Bottleneck
from flopsmith.judge.setup import Setup

WIDEST_BITS = 128
LONG_RUN_BYTES = 1024
_STRIDED_BELOW = 0.55


@dataclass(frozen=True)
class Suspect:
    bottleneck: Bottleneck
    line: int | None
    evidence: str
    technique: str
    advice: str


@dataclass(frozen=True)
class Scene:
    """One counted launch, in its setting."""

    launch: Launch
    counts: Counts
    survey: Survey
    setup: Setup

    @property
    def threads(self) -> int:
        return self.launch.warps * self.launch.warp_size

    def changed(self, access: Callable[[Access], Access] | None = None, **counts: Any) -> Launch:
        """The launch with other counts, and with each access passed through `access`."""
        if access:
            counts["accesses"] = list(map(access, self.counts.accesses))
        return self.launch.model_copy(update={"counts": self.counts.model_copy(update=counts)})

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
    return launch.model_copy(update={"grid": (max(round(programs), 1), 1, 1), **changes})


def scaled(access: Access, factor: float) -> Access:
    sizes = {"bytes": access.bytes * factor, "sector_bytes": access.sector_bytes * factor}
    return access.model_copy(update=sizes)


def coalesced(access: Access) -> Access:
    ideal = {"sector_bytes": access.bytes, "run_bytes": LONG_RUN_BYTES, "width_bits": WIDEST_BITS}
    return access.model_copy(update=ideal)


def is_strided(access: Access) -> bool:
    wasteful = access.bytes < _STRIDED_BELOW * access.sector_bytes
    return wasteful and access.stride_bytes > 0 and not access.indirect
