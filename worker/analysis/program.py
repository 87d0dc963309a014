"""Follows one program of a launch through its branches and a sample of its loops' turns."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any

from flopsmith.worker.analysis.sampling import sample_trips
from flopsmith.worker.analysis.tally import MEMORY_OPERATIONS, Tally
from flopsmith.worker.analysis.ttir import Block, Operation, symbol, values_in
from flopsmith.worker.analysis.values import Value, evaluate, scalar, unknown

_ENDINGS = ("tt.return", "scf.yield", "scf.condition")
# How long a loop is taken to be when loaded data ends it.
_GUESSED_TRIPS = 4
_WHILE_TRIPS_FOLLOWED = 32
_MAX_TRIPS = 2**32

State = list[Any]


class Program:
    def __init__(
        self,
        functions: dict[str, list[Block]],
        ids: tuple[int, ...],
        grid: tuple[int, int, int],
        tally: Tally,
    ) -> None:
        self._functions = functions
        self._ids = ids
        self._grid = grid
        self._tally = tally
        self._values: dict[str, Any] = {}

    def run(self, region: list[Block], arguments: State, names: Iterable[str] = ()) -> State:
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
            callee = Program(self._functions, self._ids, self._grid, self._tally)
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
        choice = self._choose(condition, [len(each[0].operations) for each in operation.regions])
        return self.run(operation.regions[choice], []) if choice < len(operation.regions) else []

    def _jump(self, branch: Operation, region: list[Block]) -> Block:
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
        start, stop, step = (int(each.array) for each in bounds)
        if all(each.known for each in bounds) and step:
            trips = len(range(start, stop, step))
        else:
            trips, self._tally.guessed = _GUESSED_TRIPS, True

        def turn(index: int, state: State) -> State:
            position = scalar(start + index * step, bounds[0].known)
            return self.run(loop.regions[0], [position, *state], [counter, *carried[::2]])

        return self._iterate(loop, trips, turn, self._read(carried[1::2]))

    def _while(self, loop: Operation) -> State:
        def test(state: State) -> State:
            return self.run(loop.regions[0], state, loop.operands[::2])

        def turn(_: int, state: State) -> State:
            return self.run(loop.regions[1], test(state)[1:])

        first = self._read(loop.operands[1::2])
        with self._tally.weighted(0):
            trips = _while_trips(first, lambda state: test(state)[0], turn)
        if trips is None:
            trips, self._tally.guessed = _GUESSED_TRIPS, True
        return test(self._iterate(loop, trips, turn, first))[1:]

    def _iterate(
        self, loop: Operation, trips: int, turn: Callable[[int, State], State], state: State
    ) -> State:
        before, reached = state, 0
        with self._tally.inside(loop):
            for index, weight in sample_trips(trips):
                before = _extrapolate(before, state, index - reached)
                with self._tally.turn(weight):
                    state = turn(index, before)
                reached = index + 1
        return state


def _while_trips(
    state: State, test: Callable[[State], Value], turn: Callable[[int, State], State]
) -> int | None:
    """Follows the first turns, then searches for the end as if the loop went on in even steps."""
    before = state
    for trips in range(_WHILE_TRIPS_FOLLOWED):
        condition = test(state)
        if not condition.known:
            return None
        if not condition.array:
            return trips
        before, state = state, turn(trips, state)
    further = bisect_left(
        range(_MAX_TRIPS), True, key=lambda n: not test(_extrapolate(before, state, n)).array
    )
    return _WHILE_TRIPS_FOLLOWED + further if further < _MAX_TRIPS else None


def _extrapolate(before: State, after: State, turns: int) -> State:
    """The carried values some turns later, if each goes on changing as it last did."""
    return [
        Value(new.array + (new.array - old.array) * turns, new.known)
        if turns and isinstance(new, Value) and isinstance(old, Value)
        else new
        for old, new in zip(before, after, strict=True)
    ]
