"""Sorts PyTorch operators by what they do to data, and counts their matrix FLOPs."""

import math
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch.utils.flop_counter import FlopCounterMode

Role = Literal["view", "allocate", "fill", "copy", "compute"]

_ROLES: dict[Role, str] = {
    "view": "_unsafe_view set_ resize_ record_stream is_pinned is_same_size lift_fresh",
    "allocate": "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    "fill": "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full "
    "zero_ fill_ scalar_tensor arange",
    "copy": "clone copy_ _to_copy contiguous cat stack constant_pad_nd repeat _pin_memory",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split()}
_MOVES = "flip roll index index_select embedding gather pixel_shuffle pixel_unshuffle"


def name_of(operator: Any) -> str:
    """Such as `mm`, whatever the overload. Operators from outside ATen keep their namespace."""
    return str(operator._schema.name).removeprefix("aten::")


def computes(name: str) -> bool:
    """Of an operator that is known not to be a view."""
    return name not in _ROLE_OF


def only_moves(name: str) -> bool:
    """Whether an operator that is no view leaves every value as it is, but for its dtype."""
    return name in _MOVES.split() or not computes(name)


def role_of(operator: Any) -> Role:
    name = name_of(operator)
    if name.startswith("profiler::"):
        return "view"
    if name in _ROLE_OF:
        return _ROLE_OF[name]
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return "view" if is_view and "::" not in name else "compute"


def flop_counter() -> FlopCounterMode:
    aten = torch.ops.aten
    formulas = {aten.convolution_backward: _convolution_backward, aten._grouped_mm: _grouped_mm}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # Its hooks on modules do not work under `autograd.grad`.
    counter.mod_tracker = _OneTotal()  # type: ignore[assignment]
    return counter


class _OneTotal(nullcontext[None]):
    parents = frozenset({"Global"})

    def __exit__(self, *_: object) -> None:
        pass


def _grouped_mm(left: Any, right: Any, *_: Any, **__: Any) -> int:
    """The groups share out one axis of an operand that has only two."""
    groups = left[0] if len(left) == len(right) == 3 else 1
    return int(2 * groups * left[-2] * left[-1] * right[-1])


def _convolution_backward(upstream: Any, given: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Each gradient costs what the forward pass does. PyTorch's count overlooks groups."""
    is_transposed, wanted = rest[4], rest[7]
    positions = math.prod(given if is_transposed else upstream) // weight[0]
    return int(2 * positions * math.prod(weight) * sum(wanted[:2]))
