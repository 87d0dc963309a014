"""Follows a call's floats through its launches and operators, to where they lose their digits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from flopsmith.protocol.launches import WHOLE_NUMBERS, NarrowProduct, holds
from flopsmith.worker.analysis import ir
from flopsmith.worker.analysis.dataflow import LOADS, NONE, Marks, element_types, follow, stored
from flopsmith.worker.analysis.rounded_stores import rounded_stores
from flopsmith.worker.operators import name_of, only_moves, role_of
from flopsmith.worker.runtime.rounding import RoundingTrace
from flopsmith.worker.tensors import dtype_name, tensors_in

_DATA = "data"
"""It comes from floats of the call, and not from masks or counts alone."""
_CUT = "cut"
"""It has lost digits, in whatever way."""
_REMAINDER = "remainder"
"""It is the digits that another value has lost, as in split precision."""
_INPUT, _CAST, _CAST_INPUT = "input ", "cast ", "cast input "
"""Each is followed by a type: an input as it came, a value that was cast down, and both."""

_NARROW = ("fp16", "bf16", "fp8", "int8")
_TYPES = {"f16": "fp16", "float16": "fp16", "bfloat16": "bf16", "f32": "fp32", "float32": "fp32"}
_TYPES |= {"f64": "fp64", "float64": "fp64", "i8": "int8", "uint8": "int8"}
_CONVERSIONS = ("arith.truncf", "tt.fp_to_fp", "arith.fptosi", "arith.fptoui", "arith.trunci")
_ARITHMETIC = (
    "arith.addf",
    "arith.mulf",
    "arith.divf",
    "math.",
    "tt.precise",
    "tt.reduce",
    "tt.scan",
)
_CUTTING = ("arith.andi", "math.floor", "tt.extern_elementwise", "tt.elementwise_inline_asm")
_CUTTING_OPERATORS = ("round", "floor", "trunc", "sign", "bitwise_and")
_OTHER_PRODUCTS = ("mv", "addmv", "dot", "addbmm", "_int_mm", "_grouped_mm", "_cudnn_rnn")


class _Product(NamedTuple):
    line: int | None
    operands: tuple[Marks, ...]


class PrecisionTrace(TorchFunctionMode):
    """Of one call in a dry run."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._autocast: str | None = None
        self._inputs, self._rounding = tensors_in(list(arguments)), RoundingTrace()
        self._products: set[_Product] = set()
        # Holding a storage keeps its id from being used again.
        self._buffers: dict[int, tuple[Marks, torch.UntypedStorage]] = {}
        for tensor in filter(Tensor.is_floating_point, self._inputs):
            self._mark(tensor, frozenset({_DATA, _INPUT + _type_of(tensor)}))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Autocast passes over tensors without values, and is off where operators are seen.
        to = _named(dtype_name(torch.get_autocast_dtype("cuda")))
        self._autocast = to if torch.is_autocast_enabled("cuda") else None
        return func(*args, **(kwargs or {}))

    def note_launch(self, ttir: str, tensors: list[Tensor]) -> None:
        by_type: dict[str, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            by_type[_type_of(tensor)].append(tensor)
        # Triton's IR changes, and a form that we cannot read is not the kernel's fault.
        with suppress(LookupError, ValueError):
            kernel = _parsed(ttir)
            written: dict[str, Marks] = defaultdict(frozenset)
            follow(kernel, partial(self._in_kernel, by_type, written))
            rounded = rounded_stores(kernel)
            inputs = {id(tensor.untyped_storage()) for tensor in self._inputs}
            # Pointers are not followed: a store reaches every buffer of its type.
            for tensor in tensors:
                if id(tensor.untyped_storage()) not in inputs:
                    self._mark(tensor, self._marks(tensor) | written[_type_of(tensor)])
                if not tensor.is_floating_point() and tensor.element_size() in rounded:
                    self._rounding.mark(tensor, rounded[tensor.element_size()])

    def note_operator(self, func: Any, args: Any, result: Any, line: int | None) -> None:
        self._rounding.note(func, args, result)
        name, operands = name_of(func), tensors_in(args)
        if role_of(func) in ("view", "allocate", "fill") or not tensors_in(result):
            return
        given, output = [self._marks(tensor) for tensor in operands], tensors_in(result)[0]
        marks = NONE.union(*given)
        if func.overloadpacket in flop_registry or name in _OTHER_PRODUCTS:
            factors = given[1:3] if "add" in name else given[:2]
            if to := self._autocast:
                factors = [_cast(factor, _type_of(operands[1]), to) for factor in factors]
            marks = self._multiply(line, factors)
        elif name.rstrip("_") == "sub" and len(given) == 2:
            marks = _difference(*given)
        elif name in ("_to_copy", "copy_"):
            marks = _cast(given[-1], _type_of(operands[-1]), _type_of(output))
        elif not only_moves(name):
            marks = _computed(marks)
            if _DATA in marks and name.rstrip("_") in _CUTTING_OPERATORS:
                marks |= {_CUT, _CAST + WHOLE_NUMBERS}
        for tensor in tensors_in(result):
            self._mark(tensor, NONE if tensor.dtype == torch.bool else marks)

    def rounded(self, outputs: Any) -> dict[str, str]:
        """The integer dtypes among the call's results that come from floats, and how."""
        tensors = [*tensors_in(outputs), *self._inputs]
        integers = (t for t in tensors if not t.is_floating_point() and t.dtype != torch.bool)
        return {dtype_name(t.dtype): how for t in integers if (how := self._rounding.mode_of(t))}

    def narrow_products(self, shape: int, outputs: Any) -> Iterator[NarrowProduct]:
        """Leaves out split precision, and intermediates in a 16-bit dtype of the call's own."""
        own = {_type_of(tensor) for tensor in (*self._inputs, *tensors_in(outputs))}
        products = sorted(self._products, key=lambda product: product.line or 0)
        for to in (*_NARROW, WHOLE_NUMBERS):
            mark = (_CAST_INPUT if to in own & {"fp16", "bf16"} else _CAST) + to
            for side in (0, 1):
                cast = [p for p in products if side < len(p.operands) and mark in p.operands[side]]
                is_split = any(
                    {_REMAINDER, _CAST + to} <= product.operands[side]
                    for product in products
                    if side < len(product.operands)
                )
                if cast and not is_split:
                    yield NarrowProduct(shape, to, cast[0].line)
                    break

    def _in_kernel(
        self,
        by_type: dict[str, list[Tensor]],
        written: dict[str, Marks],
        operation: ir.Operation,
        operands: list[Marks],
    ) -> Marks:
        name, marks = operation.name, NONE.union(*operands)
        source, target = (_named(element_types(operation)[at]) for at in (0, -1))
        if (value := stored(operation, operands)) is not None:
            written[target] |= value
            return NONE
        if name in LOADS:
            sources = [found for found in map(self._marks, by_type[target]) if found]
            are_inputs = all(found != _computed(found) for found in sources)
            return NONE.union(*sources) if are_inputs else _computed(NONE.union(*sources))
        if name == "tt.dot":
            return self._multiply(operation.line, operands[:2])
        if name == "tt.dot_scaled":
            return self._multiply(operation.line, [marks])
        if name in _CONVERSIONS:
            return _cast(marks, source, target)
        if name == "arith.subf":
            return _difference(*operands)
        if name in _CUTTING and _DATA in marks:
            return _computed(marks) | {_CUT}
        return _computed(marks) if name.startswith(_ARITHMETIC) else marks

    def _multiply(self, line: int | None, factors: list[Marks]) -> Marks:
        self._products.add(_Product(line, tuple(factors)))
        return NONE.union(*factors) & {_DATA}

    def _marks(self, tensor: Tensor) -> Marks:
        return self._buffers.get(id(tensor.untyped_storage()), (NONE, None))[0]

    def _mark(self, tensor: Tensor, marks: Marks) -> None:
        storage = tensor.untyped_storage()
        self._buffers[id(storage)] = marks, storage


@cache
def _parsed(ttir: str) -> list[ir.BasicBlock]:
    return next(iter(ir.parse(ttir).values()), [])


def _cast(marks: Marks, source: str, target: str) -> Marks:
    if _DATA not in marks or holds(target, source):
        return marks
    if target not in _NARROW:
        is_to_integers = target.startswith("i") and not source.startswith("i")
        return marks | {_CUT, _CAST + WHOLE_NUMBERS} if is_to_integers else marks
    inputs = [mark.removeprefix(_INPUT) for mark in marks if mark.startswith(_INPUT)]
    if inputs and all(holds(target, was) for was in inputs):  # It was widened on the way.
        return marks
    return marks | {_CUT, _CAST + target, *([_CAST_INPUT + target] if inputs else [])}


def _difference(left: Marks, right: Marks) -> Marks:
    is_remainder = _DATA in left & right and _CUT in right
    return _computed(left | right) | ({_REMAINDER} if is_remainder else NONE)


def _computed(marks: Marks) -> Marks:
    return frozenset(mark for mark in marks if not mark.startswith(_INPUT))


def _type_of(tensor: Tensor) -> str:
    return _named(dtype_name(tensor.dtype))


def _named(element: str) -> str:
    """One name for a type, from Triton's or from PyTorch's."""
    return "fp8" if element.startswith(("f8", "float8")) else _TYPES.get(element, element)
