"""Sums up a recorded tensor, so that others like it can be drawn."""

import torch
from torch import Tensor

from flopsmith.worker.runtime.compare import masked_places
from flopsmith.worker.tensors import is_finite, same_bytes
from flopsmith.worker.wire import Message

MAX_KEPT_VALUES = 2**16
_LARGEST_INDEX = 2**24
_FEW = 8
"""So few values may all be negative by chance."""
_SANE = (1e-6, 1e6)
_EXTREME = 1e20
_MANY_ZEROS = 0.01


def summarise(tensor: Tensor, after: Tensor) -> Message:
    """`tensor` holds the values from before the call. If that changed them, they may be junk."""
    if not tensor.numel():
        return {"fill": "constant", "value": 0}
    changed = not same_bytes(tensor, after)
    if tensor.is_floating_point():
        values, later = tensor.float().flatten(), after.float() if changed else None
        summary = _with_rare_values(values, later, tensor.dtype)
        if torch.finfo(tensor.dtype).tiny > _SANE[0]:  # Such values have hardly a bit in fp16.
            summary.pop("tiny", None)
        return summary
    return _of_integers(tensor.to(torch.int64).flatten(), tensor.dtype, changed)


def _with_rare_values(values: Tensor, after: Tensor | None, dtype: torch.dtype) -> Message:
    """`rare` lists the values that no random draw would give, and that the range leaves out."""
    rare = _non_finite_in(values)
    data = values[values.isfinite()] if rare else values  # Indexing takes much memory.
    if (masked := masked_places(data)) is not None:
        data, rare = data[~masked], [*rare, repr(float(data.min()))]
    if not _is_data(data, dtype, changed=after is not None):
        return _of_floats(values, after) | {"all_zeros": not values.any()}
    rare += ["0"] * bool((data == 0).float().mean() >= _MANY_ZEROS)
    return _of_floats(data, after) | {"rare": rare}


def _non_finite_in(tensor: Tensor) -> list[str]:
    if is_finite(tensor):
        return []
    values = tensor.float()
    present = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    return [name for name, where in present.items() if bool(where.any())]


def _is_data(finite: Tensor, dtype: torch.dtype, changed: bool) -> bool:
    """A mask has one finite value, and what `torch.empty` holds has extreme ones."""
    if not len(finite) or finite.min() == finite.max():
        return False
    largest = float(finite.abs().max())
    return not changed or 1 / _EXTREME < largest < min(_EXTREME, torch.finfo(dtype).max / 4)


def _of_floats(values: Tensor, after: Tensor | None) -> Message:
    low, high = float(values.min()), float(values.max())
    if low == high and after is not None:
        size = float(after.abs().nan_to_num(0, 0, 0).mean())
        if not abs(low) < _SANE[1]:  # Where a running maximum starts.
            return {"fill": "constant", "value": low}
        # State that starts as zeros is not zeros at the second step.
        if size > _SANE[0]:
            return {"fill": "uniform", "low": 0, "high": _rough(size)}
        return {"fill": "uniform", "low": 0, "high": 1, "tiny": _rough(size)}
    is_mask = bool(values.isinf().any()) and not bool(values.isnan().any())
    if is_mask and after is None:
        return {"fill": "recorded", "values": values[:MAX_KEPT_VALUES].tolist()}
    size = max(-low, high)
    if 0 < size <= _SANE[0] and (size > 1 / _EXTREME or values.all()):  # Junk has zeros too.
        # Beside larger inputs, a kernel could ignore them. So only one check has them this small.
        return _of_floats(values.double() / size, None) | {"tiny": _rough(size)}
    if not _SANE[0] < size < _SANE[1]:
        return {"fill": "normal", "mean": 0, "std": 1}
    if low == high:  # A weight of ones would hide a kernel that ignores it.
        return {"fill": "uniform", "low": _rough(low / 2), "high": _rough(1.5 * low)}
    if low >= 0 or (high <= 0 and len(values) > _FEW):
        near, far = sorted((low, high), key=abs)
        near = _rough(near) if 0.02 < near / far < 0.6 else 0 if near / far < 0.6 else far / 2
        return {"fill": "uniform", "low": _rough(near), "high": _rough(far)}
    mean, std = float(values.mean()), float(values.std())
    return {"fill": "normal", "mean": _rough(mean) if abs(mean) > std else 0, "std": _rough(std)}


def _of_integers(values: Tensor, dtype: torch.dtype, changed: bool) -> Message:
    low, high = int(values.min()), int(values.max())
    is_huge = max(-low, high) > _LARGEST_INDEX
    is_narrow = dtype.itemsize == 1 and dtype != torch.bool
    if changed and (is_huge or is_narrow or low == high):
        return {"fill": "constant", "value": low if low == high else 0}
    if is_huge or is_narrow:  # Quantised or packed data, and no indices.
        return {"fill": "integers", "low": low, "high": max(high, low + 1)}
    counting = torch.arange(len(values), device=values.device)
    if len(values) > _FEW and torch.equal(values.sort().values, counting):
        fill = "counting" if torch.equal(values, counting) else "permutation"
        return {"fill": fill, "low": low, "high": high}
    return {
        "fill": "recorded",
        "values": values[:MAX_KEPT_VALUES].tolist(),
        "low": low,
        "high": high,
        "distinct": len(values.unique()) == len(values),
        "sorted": low < high and bool((values.diff() >= 0).all()),
    }


def _rough(number: float) -> float:
    return float(f"{number:.1g}")
