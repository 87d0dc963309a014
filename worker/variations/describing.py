"""Makes a `VariedCall` of one that a task has drawn."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from flopsmith.protocol.calls import Constant, Normal, RandomIntegers, Uniform
from flopsmith.worker.capture.codegen import affine, literal
from flopsmith.worker.capture.example_data import unbroadcast
from flopsmith.worker.capture.specs import is_size
from flopsmith.worker.capture.summaries import Kept, ascends, summarise
from flopsmith.worker.runtime.calls import unflatten
from flopsmith.worker.tensors import Arguments, dtype_name
from flopsmith.worker.variations.call import Indices, Input, Layout, Size, VariedCall
from flopsmith.worker.variations.sentinels import INDEX_DTYPES

SOME_TRUE = "(torch.rand({shape}) < 0.6).index_fill(-1, torch.tensor(0), True)"
"""A mask in which no row is empty."""

_SORTED_BY_DESIGN = 6
"""Fewer random values may ascend by chance."""


def describe(arguments: Arguments) -> VariedCall:
    """Axes of one size get one label. Integers that seem to be sizes follow them."""
    described = unflatten(arguments)
    described.pop("upstream", None)  # They fit this one call. The caller has some for any.
    live = VariedCall(described, {})
    tensors = {path: leaf for path, leaf in live.leaves.items() if isinstance(leaf, Tensor)}
    scalars = {path: leaf for path, leaf in live.leaves.items() if is_size(str(path[-1]), leaf)}
    lengths = {length for tensor in tensors.values() for length in tensor.shape}
    sizes = {str(length): length for length in lengths if length > 1}
    bounds = sorted({*sizes.values(), *scalars.values()})
    leaves: dict[Any, Any] = {}
    for path, tensor in tensors.items():
        fill = _fill(unbroadcast(tensor), bounds)
        axes = [_size(tensor, axis) for axis in range(tensor.dim())]
        if isinstance(fill, Indices) and fill.bound:
            sizes[fill.bound] = fill.bound_was
            if fill.are_offsets and tensor.dim() == 1:
                axes = [Size(str(len(tensor) - 1), plus=1)]
                # The total is a valid longest length, however the offsets are changed.
                leaves |= {p: Size(fill.bound) for p in scalars if "max" in str(p[-1]).lower()}
        sizes |= {size.label: n - size.plus for size, n in zip(axes, tensor.shape, strict=True)}
        leaves[path] = Input(tuple(axes), dtype_name(tensor.dtype), fill, layout=_layout(tensor))
    leaves = {path: Size(str(n)) for path, n in scalars.items() if str(n) in sizes} | leaves
    call = VariedCall(live.with_leaves(leaves).described, sizes)
    used = {size.label for size in places(call).values()}
    return VariedCall(call.described, {label: n for label, n in sizes.items() if label in used})


def places(call: VariedCall) -> Mapping[tuple[Any, int | None], Size]:
    """Every axis of a tensor, by path and number, and every integer that goes with one."""
    found: dict[tuple[Any, int | None], Size] = {}
    for path, leaf in call.leaves.items():
        if isinstance(leaf, Input):
            found |= {(path, axis): size for axis, size in enumerate(leaf.axes)}
        elif isinstance(leaf, Size):
            found[path, None] = leaf
    return found


def _size(tensor: Tensor, axis: int) -> Size:
    length = tensor.shape[axis]
    return Size(str(length) if length > 1 else f"{length} at {axis}")


def _fill(tensor: Tensor, bounds: list[int]) -> str | Indices:
    if tensor.is_meta:
        return "torch.empty({shape})"
    if tensor.dtype == torch.bool and tensor.dim():
        if tensor.all() or not tensor.any():
            return f"torch.full({{shape}}, {bool(tensor.any())})"
        return SOME_TRUE
    if ascends(tensor) and tensor.numel() >= _SORTED_BY_DESIGN:
        low, high = map(float, tensor.float().aminmax())
        return affine("torch.rand({shape}).sort().values", high - low, low)
    fill = summarise(tensor, tensor).fill
    match fill:
        case Normal(mean, std):
            return affine("torch.randn({shape})", std, mean)
        case Uniform(low, high):
            return affine("torch.rand({shape})", high - low, low)
        case Constant(value):
            return f"torch.full({{shape}}, {literal(value)})"
        case RandomIntegers(least, most):
            return f"torch.randint({least}, {min(most + 1, 2**63 - 1)}, {{shape}})"
        case Kept() if tensor.is_floating_point():
            hidden, shown = (literal(float(end)) for end in tensor.float().aminmax())
            return f"torch.where({SOME_TRUE}, {shown}, {hidden})"
    values = tuple(tensor.flatten().long().tolist())
    high = max(values)
    # Lengths and offsets reach their bound, and indices stay below it.
    above = [size for size in bounds if size >= high and tensor.dtype in INDEX_DTYPES]
    is_permutation = sorted(values) == list(range(len(values)))
    others = [size for size in above if size not in tensor.shape and not is_permutation]
    bound = next(iter(others or [size for size in above if size > high] or above), None)
    return Indices(values, None if bound is None else str(bound), bound or high + 1)


def _layout(tensor: Tensor) -> Layout:
    shape, strides = tensor.shape, tensor.stride()
    broadcast = tuple(axis for axis, n in enumerate(shape) if n > 1 and not strides[axis])
    if unbroadcast(tensor).is_contiguous():
        return Layout(broadcast=broadcast)
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    real = [axis for axis in order if shape[axis] > 1 and strides[axis]]
    gaps = [
        (inner, max(strides[outer] // strides[inner] - shape[inner], 0))
        for outer, inner in pairwise(real)
    ]
    return Layout(tuple(order), tuple(gaps), strides[real[-1]], broadcast)
