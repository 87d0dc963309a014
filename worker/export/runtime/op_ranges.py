"""Calls whose sizes may lie anywhere in a range. `torch.compile` traces the matching."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flopsmith.worker.export.runtime.op_arguments import has_layout

RangeRecord = dict[str, Any]
"""`sizes` has each free size's two ends, and `found_at` the input and the axis that hold it.

`inputs` and `outputs` are functions of those sizes. They give a tensor as (dtype, shape, strides).
"""
_MOST_CALLS_AHEAD = 8192
_ALIGNMENT = 16
"""Triton compiles a kernel anew for an integer that is a multiple of this."""


def sizes_in(record: RangeRecord, inputs: Sequence[Any]) -> list[Any] | None:
    """The free sizes of a call. None if it lies outside the range, or differs in anything else."""
    sizes = []
    for (at, axis), (low, high) in zip(record["found_at"], record["sizes"].values(), strict=True):
        if axis is not None and inputs[at].dim() <= axis:
            return None
        size = inputs[at] if axis is None else inputs[at].size(axis)
        if size < low or size > high:
            return None
        sizes.append(size)
    for wanted, value in zip(record["inputs"](*sizes), inputs, strict=True):
        if not (has_layout(value, *wanted) if isinstance(wanted, tuple) else value == wanted):
            return None
    return sizes


def tensors_like(layouts: Sequence[Any], device: torch.device) -> list[Any]:
    """Empty tensors for the layouts. Numbers stay as they are."""
    return [
        torch.empty_strided(part[1], part[2], dtype=part[0], device=device)
        if isinstance(part, tuple)
        else part
        for part in layouts
    ]


def sizes_to_compile(record: RangeRecord) -> Iterator[tuple[int, ...]]:
    """All of the range. Of a very large one, the sizes beside its ends and each power of two."""
    spans = [range(low, high + 1) for low, high in record["sizes"].values()]
    if math.prod(map(len, spans)) <= _MOST_CALLS_AHEAD:
        return itertools.product(*spans)

    def telling(span: range) -> list[int]:
        marks = [span[0], span[-1], *(1 << bits for bits in range(span[-1].bit_length()))]
        steps = (-1, 0, 1, _ALIGNMENT)
        return sorted({mark + step for mark in marks for step in steps if mark + step in span})

    return itertools.product(*map(telling, spans))
