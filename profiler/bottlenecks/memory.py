"""Causes in how one launch reads and writes."""

from dataclasses import replace

from flopsmith.profiler.bottlenecks.finding import (
    WIDEST_BITS,
    Scene,
    Suspect,
    coalesced,
    is_strided,
    scaled,
)
from flopsmith.profiler.techniques import Technique
from flopsmith.profiler.units import size_text
from flopsmith.protocol.launches import Access, Launch

# The most elements that one program holds in registers without spilling.
_ROW_ELEMENTS = 32768


def passes(scene: Scene) -> tuple[Suspect, Launch] | None:
    again = [access for access in scene.counts.accesses if access.revisit]
    if not again:
        return None
    worst = max(again, key=lambda access: access.bytes)
    same = [access for access in again if access.buffer == worst.buffer]
    elements = round(worst.bytes / worst.element_bytes / scene.launch.programs)
    if elements <= _ROW_ELEMENTS:
        technique = Technique.SINGLE_PASS
        advice = (
            f"A program's {elements:,} elements fit in registers: load them once as one block, "
            "and fuse the passes over it. For longer rows, use an online algorithm."
        )
    else:
        technique = Technique.ONLINE_ALGORITHM
        advice = (
            f"A program's {elements:,} elements are too many to hold, so fuse passes with an "
            "online algorithm: keep running statistics in one loop, and rescale as they change."
        )
    evidence = (
        f"Each program makes {len(same) + 1} passes over `{worst.argument}`: "
        f"{size_text(sum(access.bytes for access in again))} is moved again "
        f"(line {', '.join(dict.fromkeys(str(access.line) for access in again))})."
    )
    kept = [access for access in scene.counts.accesses if not access.revisit]
    fixed = scene.changed(accesses=kept, **scene.serial_work(1 / (len(same) + 1)))
    return Suspect("passes", worst.line, evidence, technique, advice), fixed


def strided(scene: Scene) -> tuple[Suspect, Launch] | None:
    found = list(filter(is_strided, scene.counts.accesses))
    if not found:
        return None
    worst = max(found, key=lambda access: access.sector_bytes - access.bytes)
    stride = worst.stride_bytes // worst.element_bytes
    evidence = (
        f"The {worst.kind} of `{worst.argument}` is strided by {stride:,} elements, so only "
        f"{worst.bytes / worst.sector_bytes:.0%} of each sector that it touches is used."
    )
    if stride <= 4:
        advice = "Access one contiguous block, and part or merge it with tl.split and tl.join."
    else:
        advice = (
            "Give each program a 2D tile that spans 64 or more elements of the contiguous axis, "
            "and reduce or transpose it in registers."
        )
    fixed = scene.changed(lambda access: coalesced(access) if access in found else access)
    return Suspect("strided", worst.line, evidence, Technique.COALESCING, advice), fixed


def narrow_loads(scene: Scene) -> tuple[Suspect, Launch] | None:
    found = [access for access in scene.counts.accesses if _is_narrow(access, scene)]
    if not found:
        return None
    worst = max(found, key=lambda access: (access.kind == "load", access.bytes))
    evidence = (
        f"The {worst.kind} of `{worst.argument}` is narrow: {worst.width_bits} bits a thread, "
        f"where {WIDEST_BITS} are possible."
    )

    def widened(access: Access) -> Access:
        return replace(access, width_bits=WIDEST_BITS) if access in found else access

    fixed = scene.changed(widened)
    if 8 * worst.tile_bytes / scene.threads <= (worst.width_bits or 0):
        technique = Technique.VECTORISATION
        advice = "Give each thread 16 bytes or more: raise the block size or lower num_warps."
        if not scene.counts.dots:
            warps = {"num_warps": _warps_for_wide_accesses(scene)}
            fixed = replace(fixed, options=fixed.options | warps)
    else:
        technique = Technique.ALIGNMENT
        advice = (
            "The compiler vectorises only what it can prove contiguous and aligned, mask included. "
            "Make sizes and strides tl.constexpr or multiples of 16, keep % and // out of the "
            "offsets, or peel the ragged ends and mark the rest with tl.multiple_of."
        )
    return Suspect("narrow_loads", worst.line, evidence, technique, advice), fixed


def atomics(scene: Scene) -> tuple[Suspect, Launch] | None:
    found = [access for access in scene.counts.accesses if access.kind == "atomic"]
    if not found:
        return None
    worst = max(found, key=lambda access: access.sector_bytes)
    if worst.buffer is None:
        return None
    updates = worst.bytes / max(scene.dry_run.buffers[worst.buffer].bytes, 1)
    if updates < 2:
        return None
    evidence = f"Atomics update each element of `{worst.argument}` about {updates:,.0f} times."
    advice = (
        "Accumulate in registers over a longer stretch of the input, and make one atomic update "
        "a program; or store partial results and reduce them in a second kernel."
    )
    fixed = scene.changed(lambda access: scaled(access, 1 / updates) if access is worst else access)
    return Suspect("atomics", worst.line, evidence, Technique.TWO_LEVEL_REDUCTION, advice), fixed


def _warps_for_wide_accesses(scene: Scene) -> int:
    tile_bits = 8 * max(access.tile_bytes for access in scene.counts.accesses)
    warps = round(tile_bits / WIDEST_BITS / scene.launch.warp_size)
    return min(max(warps, 1), scene.launch.warps)


def _is_narrow(access: Access, scene: Scene) -> bool:
    if access.width_bits is None or access.width_bits >= WIDEST_BITS or is_strided(access):
        return False
    # The layout of a dot's result fixes the width of its store.
    can_widen = access.kind == "load" or (access.kind == "store" and not scene.counts.dots)
    return can_widen and 8 * access.run_bytes >= WIDEST_BITS
