"""Finds the rows of its inputs that a reference reads and that no kernel has to.

A reference may read a whole cache and mask half of it away. Only values show that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, tensors_in

LEAST_BYTES = 2**20
_MOST_NEEDED = 0.95
_JUNK_FACTOR = 4.0
_ROUNDING = 2.0**-7
"""Of the largest output. Atomics add in another order each time."""


def needed_shares(reference: Callable[..., Any], arguments: Arguments) -> dict[int, float]:
    """By their place, the large float tensors of which only a share of the rows reach an output.

    Gradients name the rows that may not, and other values in those rows prove it: a maximum too
    has no gradient for most of what it must read.
    """
    inputs = tensors_in(arguments)
    large = [
        at
        for at, tensor in enumerate(inputs)
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.dim() > 1
        if tensor.nbytes >= LEAST_BYTES and tensor.is_contiguous()
    ]
    try:
        outputs, used = _used_rows(reference, arguments, large) if large else ([], {})
    except torch.AcceleratorError:
        raise
    except Exception:  # It has no gradients.
        return {}
    shares = {}
    for at, rows in used.items():
        if (share := float(rows.float().mean())) > _MOST_NEEDED:
            continue
        copies = map_tensors(copy_of, arguments)
        tensor = tensors_in(copies)[at]
        size = _JUNK_FACTOR * max(abs(float(end)) for end in tensor.aminmax())
        torch.where(rows, tensor, torch.empty_like(tensor).uniform_(-1, 1).mul_(size), out=tensor)
        if all(map(_is_same, tensors_in(reference(*copies)), outputs)):
            shares[at] = share
    return shares


def _used_rows(
    reference: Callable[..., Any], arguments: Arguments, places: list[int]
) -> tuple[list[Tensor], dict[int, Tensor]]:
    inputs, leaves = iter(range(len(tensors_in(arguments)))), list[Tensor]()

    def tracked(tensor: Tensor) -> Tensor:
        if next(inputs) not in places:
            return copy_of(tensor)
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1].clone()  # Nothing may change a leaf in place.

    with torch.enable_grad():
        outputs = tensors_in(reference(*map_tensors(tracked, arguments)))
    learning = [output for output in outputs if output.requires_grad]
    upstream = [torch.randn_like(output) for output in learning]
    gradients = torch.autograd.grad(learning, leaves, upstream, allow_unused=True)
    found = zip(places, gradients, strict=True)
    used = {at: (one != 0).any(-1, keepdim=True) for at, one in found if one is not None}
    return [output.detach() for output in outputs], used


def _is_same(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not (one.is_floating_point() and one.numel()):
        return torch.equal(one, other)
    gap = _ROUNDING * float(other.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, 0, gap, equal_nan=True)
