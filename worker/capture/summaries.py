"""Says how to draw fresh tensors like a recorded one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flopsmith.protocol import calls
from flopsmith.protocol.calls import Constant, Normal, Uniform
from flopsmith.worker.runtime.compare import masked_places
from flopsmith.worker.tensors import is_finite, same_bytes

MAX_KEPT_VALUES = 2**16
_LARGEST_INDEX = 2**24
_FEW = 8
"""So few values may all be negative by chance."""
_SANE = (1e-6, 1e6)
_EXTREME = 1e20
_MANY_ZEROS = 0.01
_ROUNDING = 0.01


@dataclass(frozen=True)
class Kept:
    """Indices or a mask, whose values no draw could stand in for."""

    values: list[int | float]
    low: float = -math.inf
    high: float = math.inf
    is_distinct: bool = False
    is_sorted: bool = False


@dataclass(frozen=True)
class Summary:
    """How to draw tensors like a recorded one."""

    fill: calls.Fill | Kept
    rare: tuple[str, ...] = ()
    """The values that no random draw would give, and that `fill` leaves out."""
    tiny: float = 0
    is_all_zeros: bool = False
    ascends_between: tuple[float, ...] = ()
    is_distribution: bool = False


def summarise(tensor: Tensor, after: Tensor) -> Summary:
    """`tensor` holds the values from before the call. If that changed them, they may be junk."""
    if not tensor.numel():
        return Summary(Constant(0))
    changed = not same_bytes(tensor, after)
    if tensor.is_floating_point():
        values, later = tensor.float().flatten(), after.float() if changed else None
        summary = _with_rare_values(values, later, tensor.dtype)
        if isinstance(summary.fill, Normal | Uniform) and ascends(tensor):
            ends = tuple(float(f"{float(end):.3g}") for end in values.aminmax())
            summary = replace(summary, ascends_between=ends)
        if isinstance(summary.fill, Uniform) and tensor.dim() and tensor.shape[-1] > 1:
            off = (values.view(tensor.shape).sum(-1) - 1).abs().max()
            summary = replace(summary, is_distribution=bool(values.min() >= 0 and off < _ROUNDING))
        # Tiny values have hardly a bit in fp16.
        return replace(summary, tiny=0) if torch.finfo(tensor.dtype).tiny > _SANE[0] else summary
    return Summary(_of_integers(tensor.to(torch.int64).flatten(), tensor.dtype, changed))


def ascends(tensor: Tensor) -> bool:
    """Whether it holds finite floats that rise along its last axis."""
    if not (tensor.is_floating_point() and tensor.dim() and tensor.shape[-1] > 2):
        return False
    steps = tensor.float().diff()
    return is_finite(tensor) and bool((steps >= 0).all() and steps.any())


def _with_rare_values(values: Tensor, after: Tensor | None, dtype: torch.dtype) -> Summary:
    rare = _non_finite_in(values)
    data = values[values.isfinite()] if rare else values  # Indexing takes much memory.
    if (masked := masked_places(data)) is not None:
        data, rare = data[~masked], [*rare, repr(float(data.min()))]
    if not _is_data(data, dtype, changed=after is not None):
        return replace(_of_floats(values, after), is_all_zeros=not values.any())
    rare += ["0"] * bool((data == 0).float().mean() >= _MANY_ZEROS)
    return replace(_of_floats(data, after), rare=tuple(rare))


def _non_finite_in(tensor: Tensor) -> list[str]:
    if is_finite(tensor):
        return []
    values = tensor.float()
    present = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    return [name for name, where in present.items() if bool(where.any())]


def _is_data(finite: Tensor, dtype: torch.dtype, changed: bool) -> bool:
    """False for a mask, with its one finite value, and for what `torch.empty` holds."""
    if not len(finite) or finite.min() == finite.max():
        return False
    largest = float(finite.abs().max())
    return not changed or 1 / _EXTREME < largest < min(_EXTREME, torch.finfo(dtype).max / 4)


def _of_floats(values: Tensor, after: Tensor | None) -> Summary:
    low, high = float(values.min()), float(values.max())
    if low == high and after is not None:
        size = float(after.abs().nan_to_num(0, 0, 0).mean())
        if not abs(low) < _SANE[1]:  # Where a running maximum starts.
            return Summary(Constant(low))
        # State that starts as zeros is not zeros at the second step.
        if size > _SANE[0]:
            return Summary(Uniform(0, _rough(size)))
        return Summary(Uniform(0, 1), tiny=_rough(size))
    is_mask = bool(values.isinf().any()) and not bool(values.isnan().any())
    if is_mask and after is None:
        return Summary(Kept(values[:MAX_KEPT_VALUES].tolist()))
    size = max(-low, high)
    if 0 < size <= _SANE[0] and (size > 1 / _EXTREME or values.all()):  # Junk has zeros too.
        # Beside larger inputs, a kernel could ignore them. So only one check has them this small.
        return replace(_of_floats(values.double() / size, None), tiny=_rough(size))
    if not _SANE[0] < size < _SANE[1]:
        return Summary(Normal(0, 1))
    if low == high:  # A weight of ones would hide a kernel that ignores it.
        return Summary(Uniform(_rough(low / 2), _rough(1.5 * low)))
    if low >= 0 or (high <= 0 and len(values) > _FEW):
        near, far = sorted((low, high), key=abs)
        near = _rough(near) if 0.02 < near / far < 0.6 else 0 if near / far < 0.6 else far / 2
        return Summary(Uniform(_rough(near), _rough(far)))
    mean, std = float(values.mean()), float(values.std())
    return Summary(Normal(_rough(mean) if abs(mean) > std else 0, _rough(std)))


def _of_integers(values: Tensor, dtype: torch.dtype, changed: bool) -> calls.Fill | Kept:
    low, high = int(values.min()), int(values.max())
    is_huge = max(-low, high) > _LARGEST_INDEX
    is_narrow = dtype.itemsize == 1 and dtype != torch.bool
    if changed and (is_huge or is_narrow or low == high):
        return Constant(low if low == high else 0)
    if is_huge or is_narrow:  # Quantised or packed data, and no indices.
        return calls.RandomIntegers(low, max(high, low + 1))
    counting = torch.arange(len(values), device=values.device)
    if len(values) > _FEW and torch.equal(values.sort().values, counting):
        return calls.Counting(is_shuffled=not torch.equal(values, counting))
    is_distinct = len(values.unique()) == len(values)
    is_sorted = low < high and bool((values.diff() >= 0).all())
    return Kept(values[:MAX_KEPT_VALUES].tolist(), low, high, is_distinct, is_sorted)


def _rough(number: float) -> float:
    return float(f"{number:.1g}")
