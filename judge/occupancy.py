"""How many programs of a launch one compute unit holds at a time."""

import math
from dataclasses import dataclass

from flopsmith.judge.cards import Card
from flopsmith.judge.evidence import Launch

SIMDS_PER_UNIT = 4
_REGISTERS_PER_LANE = 512
_REGISTER_GRANULE = 8
_MAX_PROGRAMS = 32
_AMD_MAX_WARPS = 32
_NVIDIA_MAX_WARPS = {"sm_75": 32, "sm_86": 48, "sm_89": 48, "sm_120": 48}
_NVIDIA_RESERVED_SHARED = 1024


@dataclass(frozen=True)
class Occupancy:
    programs: int
    """That fit on one unit."""
    share: float
    """Their warps, as a share of the most that a unit holds."""
    limit: str
    """What keeps it from holding more."""


def occupancy(launch: Launch, card: Card) -> Occupancy:
    is_amd = card.vendor == "amd"
    max_warps = _AMD_MAX_WARPS if is_amd else _NVIDIA_MAX_WARPS.get(card.target, 64)
    reserved = 0 if is_amd else _NVIDIA_RESERVED_SHARED
    registers = math.ceil(max(launch.registers, 1) / _REGISTER_GRANULE) * _REGISTER_GRANULE
    limits = {
        "warp slots": max_warps // launch.warps,
        "program slots": _MAX_PROGRAMS,
        "registers": _REGISTERS_PER_LANE // registers * SIMDS_PER_UNIT // launch.warps,
        "shared memory": (card.shared_bytes + reserved) // max(launch.shared_bytes + reserved, 1),
    }
    limit = min(limits, key=limits.__getitem__)
    programs = max(limits[limit], 1)
    return Occupancy(programs, min(programs * launch.warps / max_warps, 1.0), limit)
