"""The estimated time of one launch, from the limits that it runs into."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flopsmith.protocol.launches import Access, Buffer, Counts, Dot, Launch, Operator
from flopsmith.protocol.machine import Card, Ceilings

LAUNCH_US = 2.0
"""Device time of a kernel that does nothing."""
HOST_LAUNCH_US = 8.0
"""Python's time to make one launch. The card idles when its kernels are shorter."""
PROGRAM_CYCLES = 140
"""For a unit to start one program."""
LOOP_TRIP_CYCLES = 14
"""Branching and barriers in one iteration of a loop."""
WARP_START_CYCLES = 68
"""For each warp, between one program's end and the next one's start in its place."""
DEPENDENT_STEPS = 0.6
"""For each step that a warp issues, how many steps' time it waits for the result."""
MEMORY_LATENCY_US = 0.46
CACHE_LATENCY_US = 0.12
ASYNC_COPY_LATENCY = 2.55
"""Of a pipelined load, which goes through shared memory and a barrier, against a plain one."""

CACHE_BYTES_PER_CYCLE = {"nvidia": 38, "amd": 32}
"""From the cache into one unit."""
REVISIT_SPEEDUP = 3.1
"""The last-level cache's bandwidth over memory's, for a second pass that hits it."""
USABLE_CACHE = 0.55
RUN_OVERHEAD_BYTES = 6
"""What memory loses at each break in a contiguous stretch."""
WIDTH_EFFICIENCY = {8: 0.55, 16: 0.75, 32: 0.92, 64: 0.98}
"""The share of the bandwidth that accesses of so many bits reach."""
PARTIAL_STORE_COST = 2.0
"""A sector that is written in part, against one that is read."""
ATOMIC_COST = 4.0
"""A sector's atomics, against a load of it."""
SAME_ADDRESS_ATOMIC_US = 0.002
SPILL_LOOP_SHARE = 0.33
"""How much of what is spilled is stored and loaded again in each iteration of a loop."""

ACCESS_STEPS = 2.2
"""Arithmetic instructions that one load or store is worth, with its address and mask."""
TRANSCENDENTAL_STEPS = 2
FULL_WARP_TILE = 23
"""The side of the smallest tile a warp at which the matrix units are kept fed."""
DOT_STEP_OVERHEAD = 1.8
"""A dot of depth K takes as long as K plus this would."""
EXPOSED_DOT_STALLS = 0.2
"""Of a plain GEMM's waits, the share that other programs do not hide."""
UNHIDDEN_VECTOR_WORK = 0.58
"""The share that runs beside no dot, however many programs share the unit."""
LEGACY_MATRIX_SHARE = 0.62
"""Of the matrix rate, for `mma.sync` on a card that has `wgmma`."""
OPERATOR_EFFICIENCY = 0.85
"""The share of the ceilings that PyTorch's own kernels reach."""

OVERLAP = 16.0
"""The power of the norm that joins limits which overlap: 1 adds them, infinity takes the worst."""
STALL_OVERLAP = 2.5
"""The same for a program's waits and the work of the others on its unit."""


SIMDS_PER_UNIT = 4
_REGISTERS_PER_LANE = 512
_REGISTER_GRANULE = 8
_MAX_PROGRAMS = 32
_AMD_MAX_WARPS = 32
_NVIDIA_MAX_WARPS = {"sm_75": 32, "sm_86": 48, "sm_89": 48, "sm_120": 48}
_NVIDIA_RESERVED_SHARED = 1024


_US = 1e6
_SECTOR_BYTES = 32
_ROWS_A_WARP = 16
# Matrix rates against fp16's. Full fp32 and fp64 run at about the vector rate on both vendors.
_PRECISION_RATES = {"f16": 1, "bf16": 1, "i8": 2, "tf32": 1 / 2, "tf32x3": 1 / 6}
_PRECISION_RATES |= {"bf16x3": 1 / 3, "bf16x6": 1 / 6}
_NO_FAST_BYTES = ("gfx90a",)
# Sampling misjudges ragged edges a little, so a count this close to a buffer's size is all of it.
_WHOLE_BUFFER = 0.85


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


def matrix_rate(precision: str, card: Card, ceilings: Ceilings) -> float:
    """FLOP/s of the matrix units on operands of a type."""
    rate = _PRECISION_RATES.get("i8" if precision.startswith("f8") else precision)
    if rate is None:
        return ceilings.vector_flops
    return ceilings.matrix_flops * (min(rate, 1) if card.target in _NO_FAST_BYTES else rate)


def distinct_bytes(counted: float, buffer: Buffer) -> float:
    """How much of a buffer is touched, if so many bytes of accesses were counted."""
    return buffer.bytes if counted > _WHOLE_BUFFER * buffer.bytes else counted


def vector_us(steps: float, transcendental: float, ceilings: Ceilings) -> float:
    """The time of vector work. A fused multiply-add is one step, and two of a datasheet's FLOPs."""
    return _US * 2 * (steps + transcendental * TRANSCENDENTAL_STEPS) / ceilings.vector_flops


def operator_us(operator: Operator, ceilings: Ceilings) -> float:
    share = _PRECISION_RATES.get(operator.precision)
    rate = share * ceilings.matrix_flops if share else ceilings.vector_flops
    busy = max(operator.bytes / ceilings.bytes_per_s, operator.matrix_flops / rate)
    return operator.repeats * (LAUNCH_US + _US * busy / OPERATOR_EFFICIENCY)


def launch_us(launch: Launch, buffers: Sequence[Buffer], card: Card, ceilings: Ceilings) -> float:
    """The estimated time of a launch with all its repeats."""
    counts, repeats = launch.counts, launch.repeats
    if counts is None:
        return repeats * LAUNCH_US
    # The busiest unit sets the time: the grid is dealt out whole programs at a time.
    queue = math.ceil(launch.programs / card.units)
    resident = min(occupancy(launch, card).programs, queue)
    program = _program_times(launch, counts, buffers, card, ceilings, queue, resident)
    waves, rest = divmod(queue, resident)
    time = waves * _wave_us(launch, program, resident)
    time += _wave_us(launch, program, rest) if rest else 0
    return repeats * (LAUNCH_US + time + queue * program.spills)


class _ProgramTimes(NamedTuple):
    """Microseconds of one program that has a unit, and that unit's share of memory, to itself."""

    supply: list[float]
    """Memory, the cache, its start, and atomics that take turns."""
    vector: float
    issue: float
    """Its vector work with its loads and stores."""
    matrix: float
    stalls: float
    pipeline: float
    spills: float


def _program_times(
    launch: Launch,
    counts: Counts,
    buffers: Sequence[Buffer],
    card: Card,
    ceilings: Ceilings,
    queue: int,
    resident: int,
) -> _ProgramTimes:
    share, cycle_us = card.units / launch.programs, _US / card.clock_hz
    cache_rate = card.units * card.clock_hz * CACHE_BYTES_PER_CYCLE[card.vendor]
    memory = _US * _memory_bytes(launch, buffers, card, resident) / ceilings.bytes_per_s / queue
    cache = share * _US * sum(map(_cache_bytes, launch.accesses)) / cache_rate
    work = share * _repeated_work(launch)
    vector = work * vector_us(counts.lane_steps, counts.transcendental_flops, ceilings)
    issue = vector + share * vector_us(_access_steps(launch), 0, ceilings)
    latency, (waits, pipelined) = _latency_us(launch, buffers), _round_trips(launch, counts)
    cycles = counts.loop_trips * LOOP_TRIP_CYCLES + launch.warps * WARP_START_CYCLES
    dependent = issue * DEPENDENT_STEPS * SIMDS_PER_UNIT / launch.warps
    contention = _contention_us(launch, buffers) / queue
    return _ProgramTimes(
        supply=[memory, cache, PROGRAM_CYCLES * cycle_us, contention],
        vector=vector,
        issue=issue,
        matrix=work * sum(_dot_us(dot, launch, card, ceilings) for dot in launch.dots),
        stalls=waits * latency + cycles * cycle_us + dependent,
        pipeline=pipelined * latency * ASYNC_COPY_LATENCY,
        spills=share * _spills_us(launch, cache_rate, ceilings),
    )


def _wave_us(launch: Launch, times: _ProgramTimes, programs: int) -> float:
    """The time of so many programs side by side on a unit."""
    idle_simds = max(SIMDS_PER_UNIT / (programs * launch.warps), 1)
    # Each SIMD has its own matrix unit, so programs of few warps cannot cover for each other.
    sharing = max(programs * (min(launch.warps / SIMDS_PER_UNIT, 1) if launch.dots else 1), 1)
    # One program's dots overlap with another's vector work; a lone program's cannot.
    serial = UNHIDDEN_VECTOR_WORK + (1 - UNHIDDEN_VECTOR_WORK) / sharing
    arithmetic = _overlap([times.issue, times.matrix]) + min(times.vector, times.matrix) * serial
    busy = _overlap([programs * _overlap([*times.supply, idle_simds * arithmetic]), times.pipeline])
    # While one program stalls, only the others can keep the unit busy.
    exposed = EXPOSED_DOT_STALLS if len(launch.dots) == 1 else 0
    others, hidden = busy * (1 - 1 / sharing), times.stalls * (1 - exposed)
    return busy / sharing + _overlap([others, hidden], STALL_OVERLAP) + times.stalls * exposed


def _repeated_work(launch: Launch) -> float:
    """How often the work is done. Where one dot feeds another, spare warps repeat rows."""
    if len({dot.line for dot in launch.dots}) < 2:
        return 1
    return max(launch.warps * _ROWS_A_WARP / max(dot.tile[0] for dot in launch.dots), 1)


def _round_trips(launch: Launch, counts: Counts) -> tuple[float, float]:
    """The waits for memory that stall a program, and those of its pipelined loops."""
    if not (launch.matrix_instruction or "").startswith("wgmma"):
        return counts.waits, counts.pipelined_waits
    # These products read one stage's buffers while they run, which leaves one fewer to load into.
    ahead = launch.options.get("num_stages", 3) - 1
    if ahead < 2:
        return counts.waits + counts.pipelined_waits, 0
    return counts.waits, counts.pipelined_waits * ahead / (ahead - 1)


def _overlap(times: Iterable[float], power: float = OVERLAP) -> float:
    return float(sum(time**power for time in times) ** (1 / power))


def _first_touches(launch: Launch, buffers: Sequence[Buffer]) -> list[tuple[Access, float]]:
    """Each access's part of the bytes that must cross the memory bus; the cache has the rest."""
    groups: dict[tuple[int | None, bool], list[Access]] = defaultdict(list)
    for access in launch.accesses:
        if not access.revisit:
            groups[access.buffer, access.kind == "load"].append(access)
    touches = []
    for (index, _), accesses in groups.items():
        counted = sum(access.sector_bytes for access in accesses)
        distinct = counted if index is None else distinct_bytes(counted, buffers[index])
        touches += [(access, distinct * access.sector_bytes / counted) for access in accesses]
    return touches


def _memory_bytes(launch: Launch, buffers: Sequence[Buffer], card: Card, resident: int) -> float:
    """The traffic in bytes at full bandwidth: slow patterns and further passes count as more."""
    touches = _first_touches(launch, buffers)
    # Between two passes, all running programs put their own data in the cache.
    running = min(resident * card.units / launch.programs, 1)
    between_passes = running * sum(size for _, size in touches)
    hits = min(USABLE_CACHE * card.cache_bytes / max(between_passes, 1), 1)
    revisit_cost = hits / REVISIT_SPEEDUP + 1 - hits
    for access in launch.accesses:
        if access.revisit:
            whole = access.bytes if access.buffer is None else buffers[access.buffer].bytes
            touches.append((access, min(access.bytes, whole) * revisit_cost))
    return sum(size / _efficiency(access) for access, size in touches)


def _efficiency(access: Access) -> float:
    run = max(access.run_bytes, _SECTOR_BYTES)
    width = WIDTH_EFFICIENCY.get(access.width_bits or 0, 1)
    return width * run / (run + RUN_OVERHEAD_BYTES)


def _cache_bytes(access: Access) -> float:
    if access.kind == "atomic":
        return access.sector_bytes * ATOMIC_COST
    wasted = access.sector_bytes - access.bytes
    return access.bytes + wasted * (PARTIAL_STORE_COST if access.kind == "store" else 1)


def _contention_us(launch: Launch, buffers: Sequence[Buffer]) -> float:
    """The time that atomics on one sector wait for each other."""
    return SAME_ADDRESS_ATOMIC_US * sum(
        access.sector_bytes / max(buffers[access.buffer].bytes, _SECTOR_BYTES)
        for access in launch.accesses
        if access.kind == "atomic" and access.buffer is not None
    )


def _latency_us(launch: Launch, buffers: Sequence[Buffer]) -> float:
    loaded = sum(access.sector_bytes for access in launch.accesses if access.kind == "load")
    missed = sum(size for access, size in _first_touches(launch, buffers) if access.kind == "load")
    # A round trip lasts as long as its slowest load, so a few misses go a long way.
    slow = math.sqrt(min(missed / max(loaded, 1), 1))
    return slow * MEMORY_LATENCY_US + (1 - slow) * CACHE_LATENCY_US


def _access_steps(launch: Launch) -> float:
    threads = launch.warps * launch.warp_size
    return ACCESS_STEPS * sum(
        access.bytes / access.tile_bytes * max(8 * access.tile_bytes / access.width_bits, threads)
        for access in launch.accesses
        if access.width_bits
    )


def _dot_us(dot: Dot, launch: Launch, card: Card, ceilings: Ceilings) -> float:
    rate = matrix_rate(dot.precision, card, ceilings)
    if launch.matrix_instruction is None:
        rate = ceilings.vector_flops
    elif launch.matrix_instruction == "mma.sync" and card.target == "sm_90":
        rate *= LEGACY_MATRIX_SHARE
    rows, columns, depth = dot.tile
    warp_tile = math.sqrt(rows * columns / launch.warps)
    fed = math.sqrt(min(warp_tile / FULL_WARP_TILE, 1))
    return _US * dot.flops / (rate * fed) * (1 + DOT_STEP_OVERHEAD / depth)


def _spills_us(launch: Launch, cache_rate: float, ceilings: Ceilings) -> float:
    """The time of spilled words, which go to the last-level cache; a loop's mostly stay closer."""
    trips = launch.counts.loop_trips if launch.counts else 0
    spilled = 2 * 4 * launch.spills * launch.warps * launch.warp_size * launch.programs
    once = 1 / (ceilings.bytes_per_s * REVISIT_SPEEDUP)
    return _US * spilled * max(once, trips * SPILL_LOOP_SHARE / cache_rate)
