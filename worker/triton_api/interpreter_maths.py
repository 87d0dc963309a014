"""Arithmetic that Triton's interpreter gets wrong or lacks: bf16, TF32 and libdevice."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.extra import cuda, hip, libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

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


def mend(tf32: bool) -> None:
    _mend_comparisons()
    _mend_bfloat16()
    _mend_dot(tf32)
    for name, function in _LIBDEVICE.items():
        for module in (libdevice, cuda.libdevice, hip.libdevice):
            setattr(module, name, _elementwise(function))


def _mend_comparisons() -> None:
    """The interpreter gives their results the operands' type, which a broadcast then believes."""
    real = InterpreterBuilder.binary_op

    def binary_op(*args: Any) -> Any:
        result = real(*args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    InterpreterBuilder.binary_op = binary_op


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


def _mend_bfloat16() -> None:
    """The interpreter holds bf16 as uint16, and computes on those integers."""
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
        if not any(each.dtype == tl.bfloat16 for each in inputs):
            return apply(self, inputs)
        wide = tuple(each.to(tl.float32) if each.dtype == tl.bfloat16 else each for each in inputs)
        results = apply(self, wide)
        if isinstance(results, tl.tensor):
            return results.to(tl.bfloat16)
        return type(results)(
            result.to(given.dtype) for result, given in zip(results, inputs, strict=True)
        )

    return widened


def _mend_dot(tf32: bool) -> None:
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
        first, *others = (semantic.to_tensor(each) for each in args)
        if others:
            first, others[0] = semantic.broadcast_impl_value(first, others[0])
        data = np.asarray(function(*(each.handle.data for each in (first, *others))))
        if (dtype := _INTEGER_RESULTS.get(data.dtype)) is None:
            dtype, data = first.dtype, data.astype(first.handle.data.dtype)
        return tl.tensor(
            TensorHandle(data, dtype), tl.block_type(dtype, first.shape) if first.shape else dtype
        )

    return call
