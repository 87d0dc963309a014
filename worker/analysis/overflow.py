"""Finds the accesses of a launch whose offsets wrap, from its TTIR and with no memory behind it.

A few programs are followed twice: in exact integers, and in the card's. An access wraps if an
element that it should reach is not the one that it does. So a finding is a witness and never a
guess: arithmetic that wraps in a masked lane, or in a hash, or that wraps back, is none.
"""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flopsmith.worker.analysis import ir
from flopsmith.worker.analysis.counting import Program, State, bind
from flopsmith.worker.analysis.ir import BasicBlock, Operation
from flopsmith.worker.analysis.tally import MEMORY_OPERATIONS
from flopsmith.worker.analysis.values import (
    Array,
    Descriptor,
    Value,
    evaluate,
    is_evaluated,
    pointer,
    scalar,
    slot_of,
    tile_of,
)
from flopsmith.worker.tensors import span
from flopsmith.worker.triton_api.hooks import tensor_behind

INT32_ELEMENTS = 2**31
"""A tensor that spans no more can be addressed in 32 bits."""
_MAX_TILE = 2**18
"""A larger tile takes minutes to compile, so nobody runs the kernel at that size."""
_TRIAL_INDEX = 3 * 5 * 2**12
"""Whole pages of any usual size, so that `index // page` and `index % page` show their sum."""
_SIGNED = ("extsi", "divsi", "remsi", "shrsi", "minsi", "maxsi", "cmpi")
_UNSIGNED = ("extui", "divui", "remui", "shrui", "minui", "maxui")
# Sums and products are right modulo 2^32, so only these operations see that one has wrapped.
_CONSUMERS = {"tt.addptr", *(f"arith.{name}" for name in (*_SIGNED, *_UNSIGNED))}
_CONTROL = ("scf.", "tt.call", "tt.get_program_id", "tt.get_num_programs")
_INTEGER = re.compile(r"[ x<(]i(8|16|32|64)\b")


class Wrap(NamedTuple):
    slot: int
    """Which of the launch's arguments is accessed."""
    line: int | None
    """Of the arithmetic that leaves its type."""


@dataclass(frozen=True)
class Offsets:
    wraps: list[Wrap]
    is_wide: bool
    """Some offset is past 2^31, and is computed in 64 bits."""


def can_run(ttir: str) -> bool:
    operations = (
        op for body in _parsed(ttir).values() for block in body for op in block.operations
    )
    return all(inner.elements <= _MAX_TILE for op in operations for inner in (op, *op.nested()))


def offsets_of(ttir: str, grid: tuple[int, int, int], arguments: list[tuple[str, Any]]) -> Offsets:
    with np.errstate(all="ignore"):
        return _Launch(ttir, grid, arguments).offsets()


@cache
def _parsed(ttir: str) -> dict[str, list[BasicBlock]]:
    return ir.parse(ttir)


class _Access(NamedTuple):
    operation: Operation
    addresses: Array
    active: Array


@dataclass
class _Trace:
    """What one program did."""

    accesses: list[_Access] = field(default_factory=list)
    sources: dict[Operation, int] = field(default_factory=dict)
    """The operations that gave an integer which depends on data, each with its bits."""
    overflows: dict[Operation, int | None] = field(default_factory=dict)
    """Those that met a wrapped value, each with the line where it had wrapped."""
    definitions: dict[str, Operation] = field(default_factory=dict)
    is_wide: bool = False


class _Launch:
    def __init__(
        self, ttir: str, grid: tuple[int, int, int], arguments: list[tuple[str, Any]]
    ) -> None:
        self._functions, self._grid = _parsed(ttir), grid
        self._kernel = next(iter(self._functions.values()))
        self._arguments = bind(arguments, list(self._kernel[0].parameters.values()))
        self._bounds: dict[int, tuple[int, int]] = {}
        """By slot, the addresses of a tensor's first and last element."""
        self._large: set[int] = set()
        for slot, (_, argument) in enumerate(arguments):
            if (tensor := tensor_behind(argument)) is not None:
                elements, size = span(tensor.shape, tensor.stride()), tensor.element_size()
                first = int(pointer(slot, int(tensor.storage_offset()) * size).array)
                self._bounds[slot] = (first, first + (elements - 1) * size)
                self._large |= {slot} if elements > INT32_ELEMENTS else set()
        # A grid may be padded, so that its last program has nothing to do.
        places = (lambda n: 0, lambda n: n * 63 // 64, lambda n: n - 1)
        self._programs = list(dict.fromkeys(tuple(map(place, grid)) for place in places))

    def offsets(self) -> Offsets:
        wraps: dict[int, Wrap] = {}
        is_wide = False
        for data in self._data():
            for ids in self._programs:
                real = self._trace(ids, data, is_exact=False)
                is_wide |= real.is_wide
                if real.overflows:
                    for wrap in self._differences(self._trace(ids, data, is_exact=True), real):
                        wraps.setdefault(wrap.slot, wrap)
        return Offsets(list(wraps.values()), is_wide)

    def _trace(self, ids: tuple[int, ...], data: dict[Operation, int], is_exact: bool) -> _Trace:
        program = _Follower(self._functions, ids, self._grid, data, is_exact)
        program.run(self._kernel, self._arguments)
        return program.trace

    def _data(self) -> Iterator[dict[Operation, int]]:
        """Loaded integers are all 0, and then each in turn is as large as its accesses allow."""
        yield {}
        if not _reads_integers(self._functions):
            return
        plain = {ids: self._trace(ids, {}, is_exact=True) for ids in self._programs}
        for source, bits in {k: v for t in plain.values() for k, v in t.sources.items()}.items():
            room = [
                most
                for ids, trace in plain.items()
                for most in self._room(trace, self._trace(ids, {source: _TRIAL_INDEX}, True))
            ]
            if room and min(room) > 0:
                yield {source: min(*room, 2 ** (bits - 1) - 1)}

    def _room(self, plain: _Trace, moved: _Trace) -> Iterator[int]:
        """For each access that an index moves, the index that takes it to its tensor's end."""
        for before, after in zip(plain.accesses, moved.accesses, strict=False):
            old, new, active = np.broadcast_arrays(before.addresses, after.addresses, before.active)
            if before.operation is after.operation and active.any():
                highest, step = int(old[active].max()), int((new - old)[active].max())
                if step > 0 and (bounds := self._bounds.get(slot_of(highest))):
                    yield (bounds[1] - highest) * _TRIAL_INDEX // step

    def _differences(self, exact: _Trace, real: _Trace) -> Iterator[Wrap]:
        remaining = list(real.accesses)
        for due in exact.accesses:
            at = next((i for i, a in enumerate(remaining) if a.operation is due.operation), None)
            made = due._replace(active=np.asarray(False)) if at is None else remaining.pop(at)
            for slot in self._large:
                first, last = self._bounds[slot]
                wanted = due.active & (due.addresses >= first) & (due.addresses <= last)
                if (wanted & ~(made.active & (made.addresses == due.addresses))).any():
                    yield Wrap(slot, _line_behind(due.operation, real))


def _reads_integers(functions: dict[str, list[BasicBlock]]) -> bool:
    operations = (op for body in functions.values() for block in body for op in block.operations)
    return any(_source_bits(inner) for op in operations for inner in (op, *op.nested()))


def _line_behind(access: Operation, trace: _Trace) -> int | None:
    """The line of the first overflow that the access depends on."""
    seen, waiting = set(), [access]
    while waiting:
        seen.add(operation := waiting.pop())
        earlier = (trace.definitions.get(name) for name in operation.operands)
        waiting += [found for found in earlier if found and found not in seen]
    lines = [line for operation, line in trace.overflows.items() if operation in seen]
    return next(filter(None, [*lines, *trace.overflows.values()]), access.line)


@cache
def _source_bits(operation: Operation) -> int | None:
    """The width of its result, if that is an integer which depends on data."""
    if is_evaluated(operation) or operation.name.startswith(_CONTROL) or not operation.results:
        return None
    last_type = re.split(r" : | -> | to ", operation.text.rpartition(" loc(")[0])[-1]
    found = _INTEGER.search(f" {last_type}")
    return int(found[1]) if found else None


@cache
def _operand_type(operation: Operation) -> tuple[int, bool]:
    """The bits of the integers that it consumes, and whether they are unsigned."""
    types = operation.text.rpartition(" loc(")[0].rpartition(" : ")[2]
    if operation.name == "tt.addptr":
        types = types.rpartition(", ")[2]
    found = _INTEGER.search(f" {types.partition(' to ')[0]}")
    is_unsigned = operation.name.endswith(_UNSIGNED) or bool(re.match(r" u[lg]", operation.text))
    return int(found[1]) if found else 64, is_unsigned


def _within(array: Array, bits: int) -> bool:
    return bool(array.min() >= -(2 ** (bits - 1)) and array.max() < 2 ** (bits - 1))


class _NoTally:
    """Nothing is counted here."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_: nullcontext()


class _Follower(Program):
    def __init__(
        self,
        functions: dict[str, list[BasicBlock]],
        ids: tuple[int, ...],
        grid: tuple[int, int, int],
        data: dict[Operation, int],
        is_exact: bool,
    ) -> None:
        super().__init__(functions, ids, grid, _NoTally())  # type: ignore[arg-type]
        self.trace = _Trace()
        self._data, self._is_exact = data, is_exact

    def _step(self, operation: Operation) -> State:
        name = operation.name
        self.trace.definitions.update(dict.fromkeys(operation.results, operation))
        if name == "scf.for":
            for bound in operation.operands[1:4]:
                self._values[bound] = self._as_held(bound, operation)
        if name in _CONSUMERS:
            return [evaluate(operation, [self._as_held(n, operation) for n in operation.operands])]
        if name in MEMORY_OPERATIONS:
            self._note_access(operation)
        if bits := _source_bits(operation):
            self.trace.sources[operation] = bits
            return [scalar(self._data.get(operation, 0), known=False)] * len(operation.results)
        return super()._step(operation)

    def _as_held(self, name: str, consumer: Operation) -> Any:
        """The operand as `consumer` sees it."""
        value, (bits, is_unsigned) = self._values[name], _operand_type(consumer)
        is_pointer = consumer.name == "tt.addptr" and name == consumer.operands[0]
        if is_pointer or not isinstance(value, Value):
            return value
        array, half = value.array, 2 ** (bits - 1)
        if bits == 64:
            self.trace.is_wide |= consumer.name == "tt.addptr" and not _within(array, 32)
            return value
        exact = np.where(array < 0, array % (2 * half), array) if is_unsigned else array
        held = array % (2 * half) if is_unsigned else (array + half) % (2 * half) - half
        if self._is_exact or np.array_equal(exact, held):
            return Value(np.asarray(exact), value.known)
        self.trace.overflows.setdefault(consumer, self._line_of_overflow(name, bits))
        return Value(np.asarray(held), value.known)

    def _line_of_overflow(self, name: str, bits: int) -> int | None:
        """Goes back to the operation that made too large a value from smaller ones."""
        line = None
        while operation := self.trace.definitions.get(name):
            line = operation.line or line
            if operation.name == "arith.trunci" or operation.regions:
                break
            operands = ((n, self._values.get(n)) for n in operation.operands)
            large = [n for n, v in operands if isinstance(v, Value) and not _within(v.array, bits)]
            name = large[0] if large else ""
        return line

    def _note_access(self, operation: Operation) -> None:
        operands, at = self._read(operation.operands), MEMORY_OPERATIONS[operation.name][1]
        if isinstance(operands[0], Descriptor):
            operands = tile_of(operands[0], operands[1:], operation)
        active = operands[at].array != 0 if operands[at:] else np.asarray(True)
        self.trace.accesses.append(_Access(operation, operands[0].array, active))
