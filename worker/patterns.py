"""Kinds of matrix that a task may promise, and that altered inputs therefore stay."""

from collections.abc import Callable

import torch
from torch import Tensor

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
