"""Raises an ordinary error where PyTorch would trip a device-side assert.

Such an assert leaves a process without a usable GPU, and the reference runs in the referee's.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.operators import name_of
from flopsmith.worker.tensors import map_tensors, tensors_in

_SUBSCRIPTS = re.compile(r"_?index(_put(_impl)?_?)?")
_ALONG_AN_AXIS = re.compile(r"gather|scatter.*|index_(select|add|copy|fill|reduce)_?")
_TRIED_ON_THE_CPU = re.compile(
    r"take|put_?|masked_scatter_?|repeat_interleave|_embedding_bag(_forward_only)?|multinomial"
    r"|max_unpool.d|multi(label)?_margin_loss(_forward)?|segment_reduce|_assert_async"
)
"""The CPU raises where the GPU asserts. These are rare enough to be run twice."""

_Range = tuple[Tensor, float, float]
"""Values, and the least and the most that they may be."""


class CheckedOperands(TorchDispatchMode):
    """Checks the values that an operator asserts on, before it runs."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        for values, least, most in operand_ranges(name, args):
            if values.numel() and not values.is_meta:
                low, high = (end.item() for end in torch.aminmax(values))
                if not least <= low <= high <= most:
                    found = high if least <= low else low
                    raise IndexError(f"`{name}` takes {least} to {most} here, and got {found}")
        if _TRIED_ON_THE_CPU.fullmatch(name) and not any(t.is_meta for t in tensors_in(args)):
            on_the_cpu, named = map_tensors(lambda t: t.to("cpu", copy=True), (args, kwargs))
            with torch.random.fork_rng(devices=[]):
                func(*on_the_cpu, **{k: v for k, v in named.items() if k != "generator"})
        return func(*args, **kwargs)


def operand_ranges(name: str, args: Any) -> Iterator[_Range]:
    match args:
        case (Tensor() as source, list() | tuple() as indices, *_) if _SUBSCRIPTS.fullmatch(name):
            axis = 0
            for index in indices:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if index is not None and not is_mask and axis < source.dim():
                    yield index, -source.shape[axis], source.shape[axis] - 1
                axis += index.dim() if is_mask else 1
        case (source, int(axis), Tensor() as index, *_) if _ALONG_AN_AXIS.fullmatch(name):
            size = source.shape[axis] if source.dim() else 1
            yield index, -size if name.startswith("index_fill") else 0, size - 1
        case (table, index, *_) if name == "embedding":
            yield index, 0, len(table) - 1
        case (scores, labels, _, _, ignored) if re.fullmatch("nll_loss(2d)?_forward", name):
            classes = scores.shape[min(1, scores.dim() - 1)]
            yield labels.masked_fill(labels == ignored, 0), 0, classes - 1
        case (probabilities, targets, *_) if name == "binary_cross_entropy":
            yield from ((probabilities, 0, 1), (targets, 0, 1))
        case (Tensor() as probabilities,) if name == "bernoulli":
            yield probabilities, 0, 1
