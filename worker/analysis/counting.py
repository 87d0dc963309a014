"""Counts one launch's traffic and arithmetic from its compiled IR, at a cost set by its tiles."""

import math
import re
from typing import Any

import numpy as np

from flopsmith.worker.analysis import assembly, ttir
from flopsmith.worker.analysis.buffers import Buffers, tensor_behind
from flopsmith.worker.analysis.program import Program
from flopsmith.worker.analysis.sampling import sample_programs
from flopsmith.worker.analysis.tally import MEMORY_OPERATIONS, Tally
from flopsmith.worker.analysis.values import Descriptor, pointer, scalar
from flopsmith.worker.triton_api.offline import Call


def count_launch(call: Call, buffers: Buffers) -> dict[str, Any]:
    """JSON in the form of `judge.evidence.Counts`."""
    binary = call.binary
    functions = ttir.parse(binary.ttir)
    kernel = next(iter(functions.values()))
    arguments = _bind(call, list(kernel[0].parameters.values()))
    threads = binary.options["num_warps"] * binary.warp_size
    tally = Tally(threads, binary.options["num_stages"], assembly.can_pipeline(binary.assembly))
    with np.errstate(all="ignore"):
        for ids, weight in sample_programs(call.grid):
            with tally.program(weight):
                Program(functions, ids, call.grid, tally).run(kernel, arguments)
    programs = math.prod(call.grid)
    return {
        "accesses": _accesses(tally, call, buffers),
        "dots": [_dot(operation, runs) for operation, runs in tally.dots.items()],
        "vector_flops": sum(tally.vector_flops.values()),
        "transcendental_flops": tally.transcendental_flops,
        "lane_steps": tally.lane_steps,
        "busiest_line": max(tally.vector_flops, key=tally.vector_flops.__getitem__, default=None),
        "loop_trips": tally.loop_trips / programs,
        "waits": tally.waits / programs,
        "pipelined_waits": tally.pipelined_waits / programs,
        "guessed": tally.guessed,
    }


def _bind(call: Call, types: list[str]) -> list[Any]:
    """A value for each parameter of the compiled function."""
    values: list[Any] = []
    for slot, (_, argument) in enumerate(call.arguments):
        tensor = tensor_behind(argument)
        if tensor is None:
            is_integer = isinstance(argument, int) and abs(argument) < 2**63
            values.append(scalar(argument) if is_integer else scalar(1, known=False))
            continue
        base = pointer(slot, int(tensor.storage_offset()) * tensor.element_size())
        if not hasattr(argument, "block_shape"):
            values.append(base)
            continue
        shape, strides = list(map(scalar, argument.shape)), list(map(scalar, argument.strides))
        if "tensordesc" in types[len(values)]:
            values.append(Descriptor(base, shape, strides))
        else:
            # A card without descriptors gets their fields, and then some flags.
            values += [base, *shape, *strides]
            while types[len(values)] == "i1":
                values.append(scalar(0))
        values += [*shape, *strides]
    return values


def _accesses(tally: Tally, call: Call, buffers: Buffers) -> list[dict[str, Any]]:
    widths = assembly.access_widths(call.binary.assembly)
    accesses = []
    for (operation, slot), traffic in tally.traffic.items():
        kind = MEMORY_OPERATIONS[operation.name][0]
        is_argument = 0 <= slot < len(call.arguments)
        name, argument = call.arguments[slot] if is_argument else ("a loaded pointer", None)
        tensor = tensor_behind(argument)
        accesses.append(
            {
                "kind": kind,
                "line": operation.line,
                "argument": name,
                "buffer": None if tensor is None else buffers.index(tensor),
                "bytes": traffic.bytes,
                "sector_bytes": traffic.sector_bytes,
                "tile_bytes": traffic.bytes / traffic.executions,
                "run_bytes": traffic.bytes / traffic.runs,
                "stride_bytes": traffic.stride_bytes,
                "element_bytes": traffic.element_bytes,
                "width_bits": widths.get((operation.place, kind)) if operation.place else None,
                "indirect": traffic.indirect,
                "revisit": traffic.revisited_bytes > traffic.bytes / 2,
            }
        )
    return accesses


def _dot(operation: ttir.Operation, runs: float) -> dict[str, Any]:
    (left, precision), result = operation.tensors[0], operation.shape
    if precision == "f32" and (mode := re.search(r"inputPrecision = (\w+)", operation.text)):
        precision = mode[1]
    return {
        "line": operation.line,
        "tile": (*result[-2:], left[-1]),
        "precision": precision,
        "flops": 2 * math.prod(result) * left[-1] * runs,
    }
