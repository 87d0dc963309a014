"""Reductions and scans as trees, as on a card.

The interpreter goes element by element, which gathers rounding error that no card has, and with
a combining function of the kernel's own takes so long that honest kernels would time out.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, ScanOps

Arrays = list[Any]
"""One for each operand, with the folded axis last."""
Combine = Callable[[Arrays, Arrays], Arrays]


def mend() -> None:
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
    arrays, combine = [_axis_last(self, each) for each in operands], _combiner(self, operands)
    while arrays[0].shape[-1] > 1:
        arrays = combine([a[..., ::2] for a in arrays], [a[..., 1::2] for a in arrays])
    return [_reduced(self, a[..., 0], each) for a, each in zip(arrays, operands, strict=True)]


def _scan(self: Any, operands: Any) -> Any:
    arrays = _prefixes([_axis_last(self, each) for each in operands], _combiner(self, operands))
    return [_scanned(self, a, each) for a, each in zip(arrays, operands, strict=True)]


def _prefixes(arrays: Arrays, combine: Combine) -> Arrays:
    step = 1
    while step < arrays[0].shape[-1]:
        # Whole blocks, because a tensor's size must be a power of two.
        combined = combine([np.roll(each, step, -1) for each in arrays], arrays)
        reached = np.arange(arrays[0].shape[-1]) >= step
        arrays = [np.where(reached, new, old) for new, old in zip(combined, arrays, strict=True)]
        step *= 2
    return arrays


def _combiner(self: Any, operands: Any) -> Combine:
    dtypes = [each.dtype for each in operands] * 2

    def combine(left: Arrays, right: Arrays) -> Arrays:
        results = self.combine_fn.fn(*map(self.to_tensor, [*left, *right], dtypes))
        results = results if isinstance(results, tuple) else (results,)
        return [np.broadcast_to(each.handle.data, left[0].shape) for each in results]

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
