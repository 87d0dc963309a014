"""Names what is remarkable in a call's values, to find the calls that bring something new."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_SENTINELS = (-1, -2, -100)
_OUTLIER = 50
"""Times the mean magnitude."""

Traits = dict[str, int | None]
"""Each with the flat position of an element that shows it, where one element can."""
_Findings = Iterator[tuple[str, Tensor | bool]]
"""A trait, and where it holds: by element, by row (one column), or for the whole tensor."""


def traits_of(tensor: Tensor) -> Traits:
    if not tensor.numel():
        return {}
    width = tensor.shape[-1] if tensor.dim() else 1
    if tensor.is_floating_point():
        findings = _of_floats(tensor.float().reshape(-1, width), torch.finfo(tensor.dtype).tiny)
    elif tensor.dtype == torch.bool:
        findings = _of_places("false", ~tensor.reshape(-1, width))
    else:
        findings = _of_integers(tensor.long().reshape(-1, width), tensor.element_size() == 1)
    traits: Traits = {}
    for trait, where in findings:
        if where is True:
            traits[trait] = None
        elif where is not False and where.any():
            traits[trait] = int(where.view(torch.uint8).argmax()) * (width // where.shape[1])
    return traits


def scalar_trait(value: float) -> str:
    if value in (0, 1, -1) or not math.isfinite(value):
        return repr(value)
    return f"{'-' * (value < 0)}about 1e{round(math.log10(abs(value)) / 2) * 2}"


def _of_floats(rows: Tensor, least_normal: float) -> _Findings:
    low, high = float(rows.min()), float(rows.max())
    yield from _of_places("0", rows == 0)
    if not math.isfinite(high - low):
        yield from _of_places("nan", rows.isnan())
        yield from _of_places("inf", rows.isposinf())
        yield from _of_places("-inf", rows.isneginf())
        rows = rows.nan_to_num(0, 0, 0)
        low, high = float(rows.min()), float(rows.max())
    if low < -_OUTLIER * max(high, 1):  # As -1e9 is, among scores or among zeros.
        yield from _of_places("a mask value", rows < low / 2)
    sizes, peaks = rows.abs(), rows.amax(1, keepdim=True)
    yield f"size {scalar_trait(max(-low, high))}", True
    yield f"signs {low < 0, high > 0}", True
    yield "a small spread", high - low < max(-low, high) / 10
    yield "an outlier", sizes > _OUTLIER * sizes.mean()
    yield "a subnormal", (sizes < least_normal) & (sizes > 0)
    yield "a constant row", peaks == rows.amin(1, keepdim=True)
    yield "a tied maximum", (rows == peaks) & ((rows == peaks).sum(1, keepdim=True) > 1)
    yield "whole numbers", torch.equal(rows, rows.round())
    yield f"ascending {bool((rows[:, 1:] >= rows[:, :-1]).all())}", True


def _of_integers(rows: Tensor, is_narrow: bool) -> _Findings:
    low, high = int(rows.min()), int(rows.max())
    yield from _of_places("negative", rows < 0)
    yield from _of_places("0", rows == 0)
    yield f"lowest {low if low in _SENTINELS else scalar_trait(low)}", rows == low
    yield f"highest of {high.bit_length()} bits", rows == high
    yield "a constant row", rows.amax(1, keepdim=True) == rows.amin(1, keepdim=True)
    if is_narrow:  # Masks and quantised data, in which order and repeats mean nothing.
        return
    values = rows.flatten()
    steps = values.diff()
    yield f"order {bool((steps >= 0).all()), bool((steps <= 0).all())}", True
    yield "consecutive", bool((steps == 1).all())
    indices, counts = values[values >= 0].unique(return_counts=True)
    yield f"distinct {bool((counts == 1).all())}", True
    if len(indices) and counts.max() > 1:
        first, second = (values == indices[counts.argmax()]).nonzero()[:2, 0]
        positions = torch.arange(len(values), device=values.device).view(rows.shape)
        yield "a duplicate", positions == first
        yield "its twin", positions == second


def _of_places(what: str, places: Tensor) -> _Findings:
    """Where a value stands matters as much as that it is there: padding, holes, whole rows."""
    if not places.any():
        yield f"no {what}", True
        return
    whole = places.all(1, keepdim=True)
    partial = places & ~whole
    yield what, places
    yield f"all {what}", bool(whole.all())
    yield f"a row of {what}", whole
    yield f"a row without {what}", ~places.any(1, keepdim=True)
    yield f"a column of {what}", bool(places.all(0).any())
    yield f"{what} at the start of a row", partial[:, :1]
    yield f"{what} at the end of a row", partial[:, -1:]
    yield f"{what} inside a row", (places[:, 1:] != places[:, :-1]).sum(1, keepdim=True) > 1
