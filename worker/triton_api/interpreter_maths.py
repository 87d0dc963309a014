"""Arithmetic that Triton's interpreter gets wrong or lacks: bf16, TF32, libdevice, reductions."""

import ctypes
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.extra import cuda, hip, libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from flopsmith.worker.triton_api.interpreter_fp8 import patch_fp8

_AS_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p "
    "log2 rint signbit sin sinh sqrt tan tanh trunc"
)
_INTEGER_RESULTS = {
    np.dtype(bool): tl.int1,
    np.dtype("int32"): tl.int32,
    np.dtype("int64"): tl.int64,
}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "atan", "atan2", "atanh")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "nearbyint": np.rint,
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "float2int_rn": lambda x: np.rint(x).astype(np.int32),
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "exp10": lambda x: np.power(10, x),
    "div_rn": np.divide,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_logf": np.log,
}


Arrays = list[Any]
"""One for each operand, with the folded axis last."""
Combine = Callable[[Arrays, Arrays], Arrays]


def patch_arithmetic(tf32: bool) -> None:
    _fold_as_trees()
    _patch_comparisons()
    _pass_over_nans()
    _patch_bfloat16()
    patch_fp8()
    _patch_dot(tf32)
    for name, function in _LIBDEVICE.items():
        for module in (libdevice, cuda.libdevice, hip.libdevice):
            setattr(module, name, _elementwise(function))


def _patch_comparisons() -> None:
    # The interpreter gives their results the operands' type, which a broadcast then believes.
    real = InterpreterBuilder.binary_op

    def binary_op(*args: Any) -> Any:
        result = real(*args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    InterpreterBuilder.binary_op = binary_op


def _pass_over_nans() -> None:
    # As `tl.maximum` does on a GPU. Triton 3.6's interpreter hands a NaN on.
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(value: Any) -> Any:
    """Rounds to nearest even, as a GPU does."""
    if value.data.dtype == np.bool_:
        return value
    floats = np.asarray(value.data, dtype=np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(floats), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    def widened(*args: Any) -> Any:
        if not any(map(_is_bfloat16, args)):
            return method(*args)
        return _narrowed(method(*map(_widened, args)))

    return widened


def _patch_bfloat16() -> None:
    # The interpreter holds bf16 as uint16, and computes on those integers.
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    real_cast, real_convert = InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp
    real_atomic = InterpreterBuilder.create_atomic_rmw

    def cast(self: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _narrowed(real_cast(self, _widened(source), tl.float32))
        return real_cast(self, _widened(source), target)

    def convert(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        narrow = source.dtype.scalar.is_fp8() or target.scalar.is_fp8()
        if narrow or rounding == ir.ROUNDING_MODE.RTZ:
            return real_convert(self, source, target, rounding)
        return cast(self, source, target)

    def atomic(self: Any, kind: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        if not _is_bfloat16(values):
            return real_atomic(self, kind, pointers, values, mask, *order)
        return _add_in_turn(pointers, values, mask)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.create_atomic_rmw = atomic
    InterpreterBuilder.get_bf16 = lambda self, value: _narrowed(self.get_fp32(value))
    for operations in (interpreter.ReduceOps, interpreter.ScanOps):
        operations.apply_impl = _reducing_in_float32(operations.apply_impl)


def _add_in_turn(pointers: Any, values: Any, mask: Any) -> Any:
    """An atomic add, which is the only atomic that bf16 has. Addresses may repeat."""
    before = np.zeros_like(values.data)
    for index in map(tuple, np.argwhere(mask.data)):
        cell = ctypes.c_uint16.from_address(int(pointers.data[index]))
        before[index] = cell.value
        pair = TensorHandle(np.array([cell.value, values.data[index]], np.uint16), tl.bfloat16)
        total = _widened(pair).data.sum(keepdims=True)
        cell.value = _narrowed(TensorHandle(total, tl.float32)).data.item()
    return TensorHandle(before, tl.bfloat16)


def _reducing_in_float32(apply: Callable[..., Any]) -> Callable[..., Any]:
    def widened(self: Any, inputs: Any) -> Any:
        if not any(block.dtype == tl.bfloat16 for block in inputs):
            return apply(self, inputs)
        wide = tuple(x.to(tl.float32) if x.dtype == tl.bfloat16 else x for x in inputs)
        results = apply(self, wide)
        if isinstance(results, tl.tensor):
            return results.to(tl.bfloat16)
        return type(results)(
            result.to(given.dtype) for result, given in zip(results, inputs, strict=True)
        )

    return widened


def _patch_dot(tf32: bool) -> None:
    real_dot = InterpreterBuilder.create_dot

    def truncated(operand: Any) -> Any:
        if operand.data.dtype != np.float32:
            return operand
        bits = operand.data.view(np.uint32) & np.uint32(0xFFFFE000)
        return TensorHandle(bits.view(np.float32), operand.dtype)

    def dot(self: Any, left: Any, right: Any, total: Any, precision: Any, *rest: Any) -> Any:
        # Where the task allows TF32 the CPU's reference is exact, and so must the kernel be.
        if not tf32 and precision == ir.INPUT_PRECISION.TF32:
            left, right = truncated(left), truncated(right)
        return real_dot(self, _widened(left), _widened(right), total, precision, *rest)

    InterpreterBuilder.create_dot = dot


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        semantic = interpreter.interpreter_semantic
        first, *others = map(semantic.to_tensor, args)
        if others:
            first, others[0] = semantic.broadcast_impl_value(first, others[0])
        data = np.asarray(function(*(block.handle.data for block in (first, *others))))
        if (dtype := _INTEGER_RESULTS.get(data.dtype)) is None:
            dtype, data = first.dtype, data.astype(first.handle.data.dtype)
        return tl.tensor(
            TensorHandle(data, dtype), tl.block_type(dtype, first.shape) if first.shape else dtype
        )

    return call


def _fold_as_trees() -> None:
    """Makes reductions and scans trees, as on a card.

    Element by element they gather rounding error that no card has, and with a combining function
    of the kernel's own they take so long that honest kernels would time out.
    """
    ReduceOps.sum, ScanOps.cumsum = _sum, _cumsum
    ReduceOps.generic_reduce = _or_else(_reduce, ReduceOps.generic_reduce)
    ScanOps.generic_scan = _or_else(_scan, ScanOps.generic_scan)


def _or_else(by_blocks: Callable[..., Any], by_elements: Callable[..., Any]) -> Callable[..., Any]:
    def fold(self: Any, operands: Any) -> Any:
        with suppress(Exception), patch.object(tl.tensor, "__bool__", _refuse_branch):
            return by_blocks(self, operands)
        return by_elements(self, operands)

    return fold


def _refuse_branch(_: Any) -> bool:
    raise TypeError("a function that branches on its operands must get them one at a time")


def _sum(self: Any, operand: Any) -> Any:
    # NumPy sums pairwise only along an axis that is contiguous.
    total = np.ascontiguousarray(_axis_last(self, operand)).sum(-1)
    return _reduced(self, total, operand)


def _cumsum(self: Any, operand: Any) -> Any:
    (sums,) = _prefixes([_axis_last(self, operand)], lambda left, right: [left[0] + right[0]])
    return [_scanned(self, sums, operand)]


def _reduce(self: Any, operands: Any) -> Any:
    arrays, combine = [_axis_last(self, block) for block in operands], _combiner(self, operands)
    while arrays[0].shape[-1] > 1:
        arrays = combine([a[..., ::2] for a in arrays], [a[..., 1::2] for a in arrays])
    return [_reduced(self, a[..., 0], block) for a, block in zip(arrays, operands, strict=True)]


def _scan(self: Any, operands: Any) -> Any:
    arrays = _prefixes([_axis_last(self, block) for block in operands], _combiner(self, operands))
    return [_scanned(self, a, block) for a, block in zip(arrays, operands, strict=True)]


def _prefixes(arrays: Arrays, combine: Combine) -> Arrays:
    step = 1
    while step < arrays[0].shape[-1]:
        # Whole blocks, because a tensor's size must be a power of two.
        combined = combine([np.roll(array, step, -1) for array in arrays], arrays)
        reached = np.arange(arrays[0].shape[-1]) >= step
        arrays = [np.where(reached, new, old) for new, old in zip(combined, arrays, strict=True)]
        step *= 2
    return arrays


def _combiner(self: Any, operands: Any) -> Combine:
    dtypes = [block.dtype for block in operands] * 2

    def combine(left: Arrays, right: Arrays) -> Arrays:
        results = self.combine_fn.fn(*map(self.to_tensor, [*left, *right], dtypes))
        results = results if isinstance(results, tuple) else (results,)
        return [np.broadcast_to(result.handle.data, left[0].shape) for result in results]

    return combine


def _axis_last(self: Any, operand: Any) -> Any:
    data = operand.handle.data
    return data.reshape(-1) if self.axis is None else np.moveaxis(data, self.axis, -1)


def _reduced(self: Any, result: Any, operand: Any) -> Any:
    if self.keep_dims:
        every_axis = tuple(range(operand.handle.data.ndim))
        result = np.expand_dims(result, every_axis if self.axis is None else self.axis)
    return self.to_tensor(result, operand.dtype)


def _scanned(self: Any, result: Any, operand: Any) -> Any:
    return self.to_tensor(np.ascontiguousarray(np.moveaxis(result, -1, self.axis)), operand.dtype)
