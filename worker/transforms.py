"""Alters inputs in a way that referee and runner repeat bit for bit, so that no data travels."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from flopsmith.protocol.runner import Transform
from flopsmith.worker.tensors import Arguments, copy_of, flat, laid_out_like, map_tensors

PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "upper": torch.triu,
    "lower": torch.tril,
    "symmetric": lambda matrix: matrix.triu() + matrix.triu(1).mT,
}
"""Each makes a matrix of its kind from any other, in the last two axes."""

_LEAST_TELLING_SIDE = 4


def can_have(pattern: str, tensor: Tensor) -> bool:
    return tensor.dim() >= 2 and (pattern != "symmetric" or tensor.shape[-2] == tensor.shape[-1])


def pattern_of(tensor: Tensor) -> str | None:
    """Of random values, which cannot have one by chance."""
    if not tensor.is_floating_point() or min(tensor.shape[-2:], default=0) < _LEAST_TELLING_SIDE:
        return None
    possible = (name for name in PATTERNS if can_have(name, tensor))
    return next((name for name in possible if torch.equal(PATTERNS[name](tensor), tensor)), None)


def transformed(arguments: Arguments, transform: Transform) -> Arguments:
    """Tensors that the recipe does not name are shared with `arguments`, not copied."""
    indices = count()

    def alter(tensor: Tensor) -> Tensor:
        own = next(indices)
        for index, action, amount in transform:
            if index == own:
                tensor = laid_out_like(tensor, _altered(tensor, action, amount).to(tensor.dtype))
        return tensor

    derived: Arguments = map_tensors(alter, arguments)
    return derived


def _altered(tensor: Tensor, action: str, amount: float) -> Tensor:
    if action in PATTERNS:
        return flat(copy_of(tensor).copy_(PATTERNS[action](tensor)))
    if action == "mirror":
        return flat(copy_of(tensor).copy_(tensor.where(tensor != 0, tensor.mT)))
    if action == "roll":
        return flat(tensor).roll(int(amount))
    # PyTorch has no arithmetic on 8-bit floats.
    values = flat(tensor).float() if tensor.element_size() == 1 else flat(tensor)
    if action == "peak":
        wide = values.float()
        typical = wide.nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-30)
        return wide * (wide.abs() / typical)
    if action == "centre":
        return values - values.max() / 2
    return (values.abs() if action == "sign" else values) * amount
