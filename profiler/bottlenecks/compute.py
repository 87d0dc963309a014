"""Causes in how one launch does its arithmetic."""

import math
from dataclasses import replace

from flopsmith.profiler.bottlenecks.finding import Scene, Suspect, coalesced, regridded, scaled
from flopsmith.profiler.cost import matrix_rate
from flopsmith.profiler.roofline import bytes_needed, task_matrix_rate
from flopsmith.profiler.techniques import Technique
from flopsmith.profiler.units import flops_text
from flopsmith.protocol.launches import Access, Dot, Launch

_GOOD_SIDE = 128
_GOOD_DEPTH = 64
_GOOD_OPTIONS = {"num_warps": 4}
_GOOD_REGISTERS = 128
_FAST_PRECISIONS = ("f16", "tf32", "f32")


def idle_matrix_unit(scene: Scene) -> tuple[Suspect, Launch] | None:
    setup, counts = scene.setup, scene.counts
    best_rate = task_matrix_rate(scene.dry_run, setup.card, setup.ceilings)
    precision = next(
        (p for p in _FAST_PRECISIONS if matrix_rate(p, setup.card, setup.ceilings) <= best_rate),
        "f32",
    )
    if counts.dots:
        return _slow_dot(scene, precision)
    flops = min(setup.work.matrix_flops, counts.vector_flops)
    # A product with little reuse, such as a matrix times a vector, waits for memory either way.
    memory_s = bytes_needed(setup.work, scene.dry_run) / setup.ceilings.bytes_per_s
    if 2 * flops * scene.launch.repeats / setup.ceilings.vector_flops < memory_s:
        return None
    if any(launch.has_dot for launch in scene.dry_run.launches):
        return None
    evidence = (
        f"The matrix units are idle: {flops_text(flops)} of products run on the vector units."
    )
    advice = "Multiply tiles of at least 16 by 16 with tl.dot, into a float32 accumulator."
    loaded = sum(access.bytes for access in counts.accesses if access.kind == "load")
    tiled = flops * max(access.element_bytes for access in counts.accesses) / _GOOD_SIDE
    dot = Dot(
        line=None, tile=(_GOOD_SIDE, _GOOD_SIDE, _GOOD_DEPTH), precision=precision, flops=flops
    )

    def in_tiles(access: Access) -> Access:
        access = coalesced(_with_loads_scaled(access, min(tiled / max(loaded, 1), 1)))
        return replace(access, tile_bytes=_GOOD_SIDE * _GOOD_DEPTH * access.element_bytes)

    fixed = scene.changed(
        in_tiles,
        dots=[dot],
        lane_steps=0,
        **scene.serial_work(0),
    )
    suspect = Suspect(
        "idle_matrix_unit", counts.busiest_line, evidence, Technique.MATRIX_UNITS, advice
    )
    return suspect, _as_good_gemm(fixed, setup.card.units)


def small_dot_tiles(scene: Scene) -> tuple[Suspect, Launch] | None:
    if not scene.counts.dots:
        return None
    dot = max(scene.counts.dots, key=lambda dot: dot.flops)
    rows, columns, depth = dot.tile
    # Tiles can grow only while the grid still covers the card.
    growth = min(_GOOD_SIDE**2 / (rows * columns), scene.launch.programs / scene.setup.card.units)
    if growth < 2 and depth >= _GOOD_DEPTH // 2:
        return None
    side, deeper = math.sqrt(max(growth, 1)), max(_GOOD_DEPTH / depth, 1)
    loaded = sum(access.bytes for access in scene.counts.accesses if access.kind == "load")
    evidence = (
        f"Tiles of {rows}x{columns}x{depth} are small: {dot.flops / max(loaded, 1):.0f} FLOPs a "
        "byte loaded, so the matrix units wait for the cache."
    )
    advice = (
        f"Use larger tiles, around {_GOOD_SIDE}x{_GOOD_SIDE}x{_GOOD_DEPTH} with 4 or 8 warps, and "
        "group the tile order so that neighbouring programs share operands."
    )
    dots = [
        replace(dot, tile=(round(m * side), round(n * side), round(k * deeper)))
        for dot in scene.counts.dots
        for m, n, k in [dot.tile]
    ]
    fixed = scene.changed(
        lambda access: _with_loads_scaled(access, 1 / side),
        dots=dots,
        **scene.serial_work(1 / deeper),
    )
    suspect = Suspect("small_tiles", dot.line, evidence, Technique.TILING, advice)
    return suspect, regridded(fixed, scene.launch.programs / side**2)


def unpipelined(scene: Scene) -> tuple[Suspect, Launch] | None:
    counts = scene.counts
    if not counts.dots or counts.pipelined_waits or counts.waits < 4:
        return None
    evidence = (
        f"The loop is not pipelined: each of a program's {counts.waits:,.0f} rounds of loads "
        "ends before its dot starts."
    )
    stages = 2 if scene.setup.card.vendor == "amd" else 3
    advice = f"Launch with num_stages={stages}, in a for loop whose loads are aligned."
    fixed = scene.changed(waits=1, pipelined_waits=counts.waits / (stages - 1))
    return Suspect(
        "unpipelined", counts.dots[0].line, evidence, Technique.PIPELINING, advice
    ), fixed


def arithmetic(scene: Scene) -> tuple[Suspect, Launch] | None:
    counts = scene.counts
    evidence = (
        f"Vector arithmetic takes the time: {flops_text(counts.vector_flops)}, and "
        f"{flops_text(counts.transcendental_flops)} of slow functions such as exp and division."
    )
    advice = (
        "Move what does not change out of loops, multiply by reciprocals, fold scales into "
        "tl.exp2, and mask only the blocks that need it. The gain is that of halving this work."
    )
    fixed = scene.changed(
        lane_steps=counts.lane_steps / 2, transcendental_flops=counts.transcendental_flops / 2
    )
    return Suspect(
        "arithmetic", counts.busiest_line, evidence, Technique.LESS_ARITHMETIC, advice
    ), fixed


def _slow_dot(scene: Scene, precision: str) -> tuple[Suspect, Launch] | None:
    card, ceilings = scene.setup.card, scene.setup.ceilings
    dot = max(scene.counts.dots, key=lambda dot: dot.flops)
    if matrix_rate(dot.precision, card, ceilings) < matrix_rate(precision, card, ceilings):
        evidence = f"The matrix units' fast path is idle: tl.dot gets {dot.precision} operands."
        advice = "Give tl.dot operands in the inputs' own type, and keep only the sum in float32."
    elif scene.launch.matrix_instruction is None and precision != "f32":
        evidence = "The matrix units are idle: this tl.dot compiles to vector instructions."
        advice = "Make every side of its tiles at least 16, and leave input_precision alone."
    else:
        return None
    dots = [replace(dot, precision=precision) for dot in scene.counts.dots]
    fixed = scene.changed(dots=dots, lane_steps=0)
    fixed = replace(fixed, matrix_instruction="any", spills=0)
    return Suspect("idle_matrix_unit", dot.line, evidence, Technique.MATRIX_UNITS, advice), fixed


def _with_loads_scaled(access: Access, factor: float) -> Access:
    return scaled(access, factor) if access.kind == "load" else access


def _as_good_gemm(launch: Launch, programs: int) -> Launch:
    return regridded(
        launch,
        programs,
        matrix_instruction="any",
        options=_GOOD_OPTIONS,
        registers=_GOOD_REGISTERS,
        spills=0,
    )
