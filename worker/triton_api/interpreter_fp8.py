"""Has the interpreter convert fp8 as a card does. Its own rounding loses the mantissa's carry."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

_FORMATS = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_SIGN = 0x80


def patch_fp8() -> None:
    real = interpreter._convert_float
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    tables = {name: codes.view(dtype).float().numpy() for name, dtype in _FORMATS.items()}

    def convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.name not in tables and target.name not in tables:
            return real(data, source, target, rounding)
        if source.name in tables:
            values = tables[source.name][data.view(np.uint8)]
        else:
            is_bits = source == tl.bfloat16
            values = (data.astype(np.uint32) << 16).view(np.float32) if is_bits else data
        if target.name in tables:
            return _encoded(values, tables[target.name], rounding == ir.ROUNDING_MODE.RTZ)
        if target == tl.bfloat16:  # It holds every fp8 value.
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(f"float{target.primitive_bitwidth}")

    interpreter._convert_float = convert


def _encoded(values: Any, table: Any, towards_zero: bool) -> Any:
    """To the nearest even code, and no further than the largest finite one."""
    steps = table[:_SIGN][np.isfinite(table[:_SIGN])]
    sizes = np.minimum(np.abs(values).astype(np.float64), steps[-1])
    below = np.searchsorted(steps, sizes, side="right") - 1
    above = np.minimum(below + 1, len(steps) - 1)
    past_the_middle = 2 * sizes - steps[below] - steps[above]
    goes_up = (past_the_middle > 0) | ((past_the_middle == 0) & (below % 2 == 1))
    codes = below if towards_zero else np.where(goes_up, above, below)
    has_negative_zero = table[_SIGN] == 0
    codes = codes + _SIGN * (np.signbit(values) & ((codes > 0) | has_negative_zero))
    return np.where(np.isnan(values), np.isnan(table).argmax(), codes).astype(np.uint8)
