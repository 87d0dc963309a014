"""Counts one launch's traffic and arithmetic from its compiled IR, at a cost set by its tiles.

It follows a sample of the programs through their branches and a sample of their loops' iterations.
"""

import copy
import itertools
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from flopsmith.protocol.launches import Access, Counts, Dot
from flopsmith.worker.analysis import ir
from flopsmith.worker.analysis.ir import BasicBlock, Operation, symbol, values_in
from flopsmith.worker.analysis.tally import MEMORY_OPERATIONS, Tally
from flopsmith.worker.analysis.values import Descriptor, Value, evaluate, pointer, scalar, unknown
from flopsmith.worker.triton_api.hooks import tensor_behind
from flopsmith.worker.triton_api.offline import CapturedLaunch

_ENDINGS = ("tt.return", "scf.yield", "scf.condition")
# How long a loop is taken to be when loaded data ends it.
_GUESSED_TRIPS = 4
_WHILE_TRIPS_FOLLOWED = 32
_MAX_TRIPS = 2**32

State = list[Any]

_INNER_PAIRS = 4
_WHOLE_GRID = 8
_WHOLE_LOOP = 5
# Irrational steps, one an axis, so that samples never fall in step with a grid's own period.
_STEPS = (0.6180339887, 0.4142135624, 0.7320508076)


def count_launch(launch: CapturedLaunch, buffers: list[int | None]) -> Counts:
    """`buffers` has the number of the buffer behind each of the launch's arguments."""
    binary = launch.binary
    functions = ir.parse(binary.ttir)
    kernel = next(iter(functions.values()))
    arguments = bind(launch.arguments, list(kernel[0].parameters.values()))
    threads = binary.options["num_warps"] * binary.warp_size
    tally = Tally(threads, binary.options["num_stages"], ir.can_pipeline(binary.assembly))
    with np.errstate(all="ignore"):
        for ids, weight in _sample_programs(launch.grid):
            with tally.program(weight):
                Program(functions, ids, launch.grid, tally).run(kernel, arguments)
    programs = math.prod(launch.grid)
    return Counts(
        accesses=list(_accesses(tally, launch, buffers)),
        dots=[_dot(operation, runs) for operation, runs in tally.dots.items()],
        vector_flops=sum(tally.vector_flops.values()),
        transcendental_flops=tally.transcendental_flops,
        lane_steps=tally.lane_steps,
        busiest_line=max(tally.vector_flops, key=tally.vector_flops.__getitem__, default=None),
        loop_trips=tally.loop_trips / programs,
        waits=tally.waits / programs,
        pipelined_waits=tally.pipelined_waits / programs,
        guessed=tally.guessed,
    )


def bind(arguments: list[tuple[str, Any]], types: list[str]) -> list[Any]:
    """A value for each parameter of the compiled function."""
    values: list[Any] = []
    for slot, (_, argument) in enumerate(arguments):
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


def _accesses(tally: Tally, launch: CapturedLaunch, buffers: list[int | None]) -> Iterator[Access]:
    widths = ir.access_widths(launch.binary.assembly)
    for (operation, slot), traffic in tally.traffic.items():
        kind, is_argument = MEMORY_OPERATIONS[operation.name][0], 0 <= slot < len(buffers)
        yield Access(
            kind=kind,
            line=operation.line,
            argument=launch.arguments[slot][0] if is_argument else "a loaded pointer",
            buffer=buffers[slot] if is_argument else None,
            bytes=traffic.bytes,
            sector_bytes=traffic.sector_bytes,
            tile_bytes=traffic.bytes / traffic.executions,
            run_bytes=traffic.bytes / traffic.runs,
            stride_bytes=traffic.stride_bytes,
            element_bytes=traffic.element_bytes,
            width_bits=widths.get((operation.location, kind)) if operation.location else None,
            indirect=traffic.indirect,
            revisit=traffic.revisited_bytes > traffic.bytes / 2,
        )


def _dot(operation: Operation, runs: float) -> Dot:
    (left, precision), result = operation.tensors[0], operation.shape
    if precision == "f32" and (mode := re.search(r"inputPrecision = (\w+)", operation.text)):
        precision = mode[1]
    tile = (result[-2], result[-1], left[-1])
    return Dot(operation.line, tile, precision, flops=2 * math.prod(result) * left[-1] * runs)


class Program:
    """Interprets one program's integer arithmetic, and adds its work to the tally."""

    def __init__(
        self,
        functions: dict[str, list[BasicBlock]],
        ids: tuple[int, ...],
        grid: tuple[int, int, int],
        tally: Tally,
    ) -> None:
        self._functions = functions
        self._ids = ids
        self._grid = grid
        self._tally = tally
        self._values: dict[str, Any] = {}

    def run(self, region: list[BasicBlock], arguments: State, names: Iterable[str] = ()) -> State:
        """The values that the region ends with."""
        block = region[0]
        self._values.update(zip(names or block.parameters, arguments, strict=False))
        while block.operations:
            last = block.operations[-1]
            for operation in block.operations:
                if operation.name in _ENDINGS:
                    return self._read(operation.operands)
                if not operation.name.startswith("cf."):
                    self._values.update(zip(operation.results, self._step(operation), strict=False))
            if not last.name.startswith("cf."):
                break
            block = self._jump(last, region)
        return []

    def _read(self, names: list[str]) -> State:
        return [self._values[name] for name in names]

    def _step(self, operation: Operation) -> State:
        if operation.name == "scf.for":
            return self._for(operation)
        if operation.name == "scf.while":
            return self._while(operation)
        if operation.name in ("tt.get_program_id", "tt.get_num_programs"):
            axes = self._ids if operation.name == "tt.get_program_id" else self._grid
            return [scalar(axes["xyz".index(operation.text.split()[0])])]
        operands = self._read(operation.operands)
        if operation.name == "scf.if":
            return self._if(operation, operands[0])
        if operation.name == "tt.call":
            callee = copy.copy(self)
            callee._values = {}
            return callee.run(self._functions[symbol(operation)], operands)
        if operation.name in MEMORY_OPERATIONS:
            self._tally.add_access(operation, operands)
            return [unknown(operation)]
        self._tally.add_arithmetic(operation, operands)
        if len(operation.results) != 1:
            return [unknown(operation)] * len(operation.results)
        return [evaluate(operation, operands)]

    def _choose(self, condition: Value, lengths: list[int]) -> int:
        """Which of two branches runs. When loaded data decides, it is the longer."""
        if condition.known:
            return 0 if condition.array else 1
        self._tally.guessed = True
        return lengths.index(max(lengths))

    def _if(self, operation: Operation, condition: Value) -> State:
        choice = self._choose(
            condition, [len(region[0].operations) for region in operation.regions]
        )
        return self.run(operation.regions[choice], []) if choice < len(operation.regions) else []

    def _jump(self, branch: Operation, region: list[BasicBlock]) -> BasicBlock:
        blocks = {block.label: block for block in region}
        targets = re.findall(r"(\^\w+)(\([^)]*\))?", branch.text)
        lengths = [len(blocks[label].operations) for label, _ in targets]
        choice = self._choose(self._values[branch.operands[0]], lengths) if targets[1:] else 0
        label, passed = targets[choice]
        arguments = self._read(values_in(passed))
        self._values.update(zip(blocks[label].parameters, arguments, strict=True))
        return blocks[label]

    def _for(self, loop: Operation) -> State:
        counter, *rest = loop.operands
        bounds, carried = self._read(rest[:3]), rest[3:]
        start, stop, step = (int(bound.array) for bound in bounds)
        if all(bound.known for bound in bounds) and step:
            trips = len(range(start, stop, step))
        else:
            trips, self._tally.guessed = _GUESSED_TRIPS, True

        def iteration(index: int, state: State) -> State:
            position = scalar(start + index * step, bounds[0].known)
            return self.run(loop.regions[0], [position, *state], [counter, *carried[::2]])

        return self._iterate(loop, trips, iteration, self._read(carried[1::2]))

    def _while(self, loop: Operation) -> State:
        def test(state: State) -> State:
            return self.run(loop.regions[0], state, loop.operands[::2])

        def iteration(_: int, state: State) -> State:
            return self.run(loop.regions[1], test(state)[1:])

        first = self._read(loop.operands[1::2])
        with self._tally.weighted(0):
            trips = _while_trips(first, lambda state: test(state)[0], iteration)
        if trips is None:
            trips, self._tally.guessed = _GUESSED_TRIPS, True
        return test(self._iterate(loop, trips, iteration, first))[1:]

    def _iterate(
        self, loop: Operation, trips: int, iteration: Callable[[int, State], State], state: State
    ) -> State:
        before, reached = state, 0
        with self._tally.inside(loop):
            for index, weight in _sample_trips(trips):
                before = _extrapolate(before, state, index - reached)
                with self._tally.iteration(weight):
                    state = iteration(index, before)
                reached = index + 1
        return state


def _while_trips(
    state: State, test: Callable[[State], Value], iteration: Callable[[int, State], State]
) -> int | None:
    """Follows the first iterations, then searches for the end as if the loop went on evenly."""
    before = state
    for trips in range(_WHILE_TRIPS_FOLLOWED):
        condition = test(state)
        if not condition.known:
            return None
        if not condition.array:
            return trips
        before, state = state, iteration(trips, state)
    further = bisect_left(
        range(_MAX_TRIPS), True, key=lambda n: not test(_extrapolate(before, state, n)).array
    )
    return _WHILE_TRIPS_FOLLOWED + further if further < _MAX_TRIPS else None


def _extrapolate(before: State, after: State, iterations: int) -> State:
    """The carried values some iterations later, if each goes on changing as it last did."""
    return [
        Value(new.array + (new.array - old.array) * iterations, new.known)
        if iterations and isinstance(new, Value) and isinstance(old, Value)
        else new
        for old, new in zip(before, after, strict=True)
    ]


def _sample_programs(grid: tuple[int, int, int]) -> list[tuple[tuple[int, ...], float]]:
    """Program ids with weights that add up to the grid.

    The first program of an axis often has extra work and the last is ragged, so each stands for
    itself alone. The others come in mirrored pairs, which averages triangular work exactly.
    """
    if math.prod(grid) <= _WHOLE_GRID:
        return [(ids, 1.0) for ids in itertools.product(*map(range, grid))]
    samples: dict[tuple[int, ...], float] = {}
    for spans in itertools.product(*map(_spans, grid)):
        size = math.prod(map(len, spans))
        pairs = math.ceil(_INNER_PAIRS * size / math.prod(grid))
        for pair in range(1, pairs + 1):
            picks = [
                (span, int(pair * step % 1 * len(span)))
                for span, step in zip(spans, _STEPS, strict=True)
            ]
            for ids in (tuple(s[i] for s, i in picks), tuple(s[-1 - i] for s, i in picks)):
                samples[ids] = samples.get(ids, 0) + size / (2 * pairs)
    return list(samples.items())


def _sample_trips(trips: int) -> list[tuple[int, float]]:
    """The first two iterations, a mirrored pair and the last, weighted to add up to `trips`."""
    if trips <= _WHOLE_LOOP:
        return [(iteration, 1.0) for iteration in range(trips)]
    middle = range(2, trips - 1)
    pick, weight = len(middle) // 4, len(middle) / 2
    return [(0, 1.0), (1, 1.0), (middle[pick], weight), (middle[-1 - pick], weight), (trips - 1, 1)]


def _spans(size: int) -> list[range]:
    edges = sorted({0, 1, size - 1, size})
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
