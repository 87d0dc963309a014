"""Causes in how one launch is cut into programs, and how many of them the card holds."""

import math
from dataclasses import replace

from flopsmith.profiler.bottlenecks.finding import (
    WIDEST_BITS,
    Scene,
    Suspect,
    coalesced,
    is_strided,
    regridded,
)
from flopsmith.profiler.cost import occupancy
from flopsmith.profiler.techniques import Technique
from flopsmith.profiler.units import size_text
from flopsmith.protocol.launches import Access, Launch

_GOOD_TILE_BYTES = 4096
_SMALL_TILE_BYTES = 1024
_PROGRAMS_PER_UNIT = 8
# The smallest tile of a dot whose program keeps a unit busy alone.
_LONE_TILE_ELEMENTS = 64 * 64
_LOW_OCCUPANCY = 0.3


def spills(scene: Scene) -> tuple[Suspect, Launch] | None:
    launch = scene.launch
    if not launch.spills:
        return None
    evidence = (
        f"`{launch.name}` spills {launch.spills:,} registers a thread to memory, beyond the "
        f"{launch.registers} that it holds."
    )
    advice = (
        f"Hold less in each thread: raise num_warps from {launch.warps}, or use a smaller block "
        "and loop over it."
    )
    # Either remedy frees registers, which lets more programs share a unit.
    fixed = replace(launch, spills=0, registers=launch.registers // 4)
    return Suspect(
        "spills", launch.line, evidence, Technique.LOWER_REGISTER_PRESSURE, advice
    ), fixed


def small_blocks(scene: Scene) -> tuple[Suspect, Launch] | None:
    launch, counts = scene.launch, scene.counts
    if counts.dots or not counts.accesses:
        return None
    main = max(counts.accesses, key=lambda access: access.tile_bytes)
    if main.tile_bytes >= _SMALL_TILE_BYTES:
        return None
    growth = _GOOD_TILE_BYTES / main.tile_bytes
    fewer_trips = min(growth, max(counts.loop_trips, 1))
    fewer_programs = min(growth / fewer_trips, max(launch.programs / scene.setup.card.units, 1))
    elements = main.tile_bytes / main.element_bytes
    is_narrow = (main.width_bits or WIDEST_BITS) < WIDEST_BITS
    width = f", in narrow {main.width_bits}-bit accesses" if is_narrow else ""
    evidence = (
        f"The block size is small: {launch.programs:,} programs of {scene.threads} threads move "
        f"{size_text(main.tile_bytes)} at a time{width}."
    )
    advice = (
        f"Use a larger block, of about {_GOOD_TILE_BYTES // main.element_bytes:,} elements, so "
        "that accesses are vectorised. If rows are short, take several in each program."
    )

    def grown(access: Access) -> Access:
        access = replace(access, tile_bytes=access.tile_bytes * growth)
        return access if is_strided(access) or access.indirect else coalesced(access)

    fixed = scene.changed(
        grown,
        lane_steps=counts.lane_steps * min(elements / scene.threads, 1),
        **scene.serial_work(1 / fewer_trips),
    )
    suspect = Suspect("small_tiles", launch.line, evidence, Technique.LARGER_BLOCKS, advice)
    return suspect, regridded(fixed, launch.programs / fewer_programs)


def small_grid(scene: Scene) -> tuple[Suspect, Launch] | None:
    launch, card = scene.launch, scene.setup.card
    wanted = card.units * _programs_per_unit(launch)
    room = card.units * occupancy(launch, card).programs
    if launch.programs >= 0.75 * min(wanted, room):
        return None
    evidence = (
        f"The grid is too small to fill the card: {launch.programs:,} "
        f"program{'s' * (launch.programs > 1)}, where its {card.units} units hold {room:,}."
    )
    if scene.counts.dots:
        technique = Technique.SPLIT_K
        advice = "Launch more programs: split the K loop over a grid axis, or use smaller tiles."
    else:
        technique = Technique.MORE_PROGRAMS
        advice = (
            f"Split the work over {math.ceil(wanted / 100) * 100:,} programs or more. To split a "
            "reduction, combine partial results in a second small kernel or with atomics."
        )
    fixed = regridded(scene.changed(**scene.serial_work(launch.programs / wanted)), wanted)
    return Suspect("small_grid", launch.line, evidence, technique, advice), fixed


def low_occupancy(scene: Scene) -> tuple[Suspect, Launch] | None:
    launch = scene.launch
    found = occupancy(launch, scene.setup.card)
    # A good GEMM runs at a low occupancy.
    if found.share > _LOW_OCCUPANCY or scene.counts.dots or launch.spills:
        return None
    evidence = (
        f"Occupancy is {found.share:.0%}, limited by {found.limit} ({launch.registers} registers a "
        f"thread, {size_text(launch.shared_bytes)} shared): too few warps to hide memory latency."
    )
    advice = "Raise num_warps, or use a smaller block or fewer stages, so that more warps fit."
    suspect = Suspect("low_occupancy", launch.line, evidence, Technique.HIGHER_OCCUPANCY, advice)
    return suspect, replace(
        launch, registers=launch.registers // 4, shared_bytes=launch.shared_bytes // 4
    )


def _programs_per_unit(launch: Launch) -> int:
    if not launch.dots:
        return _PROGRAMS_PER_UNIT
    elements = max(dot.tile[0] * dot.tile[1] for dot in launch.dots)
    return min(math.ceil(_LONE_TILE_ELEMENTS / elements), _PROGRAMS_PER_UNIT)
