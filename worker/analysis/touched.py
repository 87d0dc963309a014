"""How much of its tensors a PyTorch operator reads and writes: with indices, only a part."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from flopsmith.worker.operators import name_of, role_of
from flopsmith.worker.tensors import tensors_in

_GATHERS = ("index", "_unsafe_index", "index_select", "embedding", "gather", "take")
_OVERWRITES = ("index_copy_", "index_put_", "_index_put_impl_", "scatter_")
_UPDATES = ("index_add_", "scatter_add_", "scatter_reduce_")


class Touch(NamedTuple):
    tensor: Tensor
    bytes: int
    is_indexed: bool = False
    """Indices may repeat, and then it is less."""


def touched(operator: Any, args: Any, result: Any) -> tuple[list[Touch], list[Touch]]:
    """What it reads, and what it writes."""
    name = name_of(operator)
    reads, writes = ([Touch(t, distinct_bytes(t)) for t in tensors_in(v)] for v in (args, result))

    def part(touch: Touch, elements: float) -> Touch:
        size = min(touch.bytes, math.ceil(elements * touch.tensor.element_size()))
        return Touch(touch.tensor, size, is_indexed=True)

    # These take their first tensor only for its shape, or to overwrite it.
    if role_of(operator) == "fill" or name == "copy_" or name.endswith("_like"):
        return reads[1:] if args and isinstance(args[0], Tensor) else reads, writes
    if name in _GATHERS:
        reads[0] = part(reads[0], result.numel())
    elif name in (*_OVERWRITES, *_UPDATES):
        writes[0] = part(writes[0], max(touch.tensor.numel() for touch in reads[1:]))
        reads = [writes[0], *reads[1:]] if name in _UPDATES else reads[1:]
    elif name == "_grouped_mm" and (args[0].dim(), args[1].dim()) == (2, 3):
        reads[1] = part(reads[1], len(args[0]) * math.prod(args[1].shape[1:]))  # A group a row.
    return reads, writes


def distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
