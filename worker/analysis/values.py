"""Integer and pointer arithmetic on NumPy arrays. Floats have no value here, only a cost.

Broadcasts are left to NumPy, so an array is a scalar or has the tensor's rank with some sizes 1.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flopsmith.worker.analysis.ir import Operation, type_bytes

Array = NDArray[np.int64]

# Each pointer argument gets an address space of its own, so an address names its argument.
_SPACE_BITS = 44


class Value(NamedTuple):
    array: Array
    known: bool = True
    """If not, it came from loaded data and `array` is a stand-in."""


class Descriptor(NamedTuple):
    base: Value
    shape: list[Value]
    strides: list[Value]


def scalar(number: int, known: bool = True) -> Value:
    return Value(np.asarray(number, dtype=np.int64), known)


def pointer(slot: int, offset: int) -> Value:
    return scalar(((slot + 1) << _SPACE_BITS) + offset)


def slot_of(address: int) -> int:
    return ((address + (1 << (_SPACE_BITS - 1))) >> _SPACE_BITS) - 1


def unknown(operation: Operation) -> Value:
    """A result that depends on data. Integers are taken to be scattered, conditions to hold."""
    if re.search(r"(?:x|[ (<])i(?:32|64)\b[>)]* loc\(", operation.text):
        # The last tensor in the text of a reduction to a scalar is its operand.
        is_a_scalar = re.search(r"-> \(?(?:\w+, )*i(?:32|64)\)? loc\(", operation.text)
        return Value(_scattered(() if is_a_scalar else operation.shape), known=False)
    return scalar(1, known=False)


def evaluate(operation: Operation, operands: list[Any]) -> Value | Descriptor:
    """The result of an operation that neither touches memory nor branches."""
    name = operation.name
    if name == "arith.constant":
        return _constant(operation)
    if name == "tt.make_range":
        return Value(np.arange(operation.attribute("start") or 0, operation.attribute("end")))
    if name == "tt.make_tensor_descriptor":
        rank = len(operands) // 2
        return Descriptor(operands[0], operands[1 : rank + 1], operands[rank + 1 :])
    if name in _UNCHANGED:
        return operands[0]  # type: ignore[no-any-return]
    if not all(isinstance(operand, Value) for operand in operands):
        return operands[-1] if name == "arith.select" else unknown(operation)
    known = all(operand.known for operand in operands)
    arrays = [operand.array for operand in operands]
    if name == "arith.cmpi":
        compare = _COMPARISONS[operation.text.split(",")[0].strip()[-2:]]
        return Value(compare(*arrays).astype(np.int64)) if known else scalar(1, known=False)
    if name == "arith.xori" and not known and re.search(r"[ x]i1\b", operation.text):
        return scalar(1, known=False)
    if name in _ARITHMETIC:
        return Value(np.asarray(_ARITHMETIC[name](*arrays)), known)
    if name == "tt.addptr":
        return Value(np.asarray(arrays[0] + arrays[1] * pointee_bytes(operation)), known)
    if name in _RESHAPES and arrays[0].ndim:
        return Value(_RESHAPES[name](operation, arrays[0]), known)
    return operands[0] if name in _RESHAPES else unknown(operation)


def is_evaluated(operation: Operation) -> bool:
    """Whether its result follows from its operands here, and is no stand-in for data."""
    special = ("arith.constant", "arith.cmpi", "tt.make_range", "tt.make_tensor_descriptor")
    return operation.name in {*special, "tt.addptr", *_UNCHANGED, *_ARITHMETIC, *_RESHAPES}


def pointee_bytes(operation: Operation) -> int:
    found = re.search(r"!tt\.ptr<([\w!]+)", operation.text)
    return type_bytes(found[1] if found else operation.tensors[-1][1])


def tile_of(descriptor: Descriptor, offsets: list[Value], operation: Operation) -> list[Value]:
    """The pointers and the mask that a descriptor's load or store amounts to."""
    block = operation.tensors[0][0]
    addresses, inside = descriptor.base.array, scalar(1).array
    for axis, steps in enumerate(np.ix_(*map(np.arange, block))):
        index = offsets[axis].array.flat[0] + steps
        addresses = addresses + index * descriptor.strides[axis].array * pointee_bytes(operation)
        if offsets[axis].known and descriptor.shape[axis].known:
            inside = inside & (index >= 0) & (index < descriptor.shape[axis].array)
    return [Value(addresses, all(offset.known for offset in offsets)), Value(inside)]


@cache
def _scattered(shape: tuple[int, ...]) -> Array:
    return (np.arange(1, math.prod(shape) + 1) * 40503 % 65521).reshape(shape)


def _constant(operation: Operation) -> Value:
    literal = re.match(r" (?:dense<)?(-?\d+|true|false)[> ]", operation.text)
    if literal is None:
        return scalar(1, known=False)
    return scalar(int({"true": "1", "false": "0"}.get(literal[1], literal[1])))


def _remainder(left: Array, right: Array) -> Array:
    return np.fmod(left, np.where(right == 0, 1, right))


def _quotient(left: Array, right: Array) -> Array:
    """Rounded toward zero, as on the card."""
    return np.asarray((left - _remainder(left, right)) // np.where(right == 0, 1, right))


def _transpose(operation: Operation, array: Array) -> Array:
    order = re.findall(r"array<i32: ([\d, ]+)>", operation.text)[0]
    return array.transpose([int(axis) for axis in order.split(",")])


_UNCHANGED = frozenset(
    {"tt.splat", "tt.broadcast", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int"}
    | {"arith.extsi", "arith.extui", "arith.trunci", "arith.index_cast"}
)
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _quotient,
    "arith.divui": _quotient,
    "arith.remsi": _remainder,
    "arith.remui": _remainder,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": np.right_shift,
    "arith.minsi": np.minimum,
    "arith.minui": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.maxui": np.maximum,
    "arith.select": np.where,
    "math.absi": np.abs,
}
_RESHAPES: dict[str, Callable[[Operation, Array], Array]] = {
    "tt.expand_dims": lambda op, array: np.expand_dims(array, op.attribute("axis") or 0),
    "tt.reshape": lambda op, array: np.broadcast_to(array, op.tensors[0][0]).reshape(op.shape),
    "tt.trans": _transpose,
}
