"""What a region's task runs on: it draws inputs, and calls the original. Tasks carry a copy."""

import base64
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HOLES = 0.2
_IGNORED = 0.2


def normal(shape: Sequence[int], dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return torch.empty(shape, dtype=dtype).normal_(mean, std)


def between(shape: Sequence[int], dtype: torch.dtype, *quantiles: float) -> Tensor:
    """With these evenly spaced quantiles. Two give a uniform distribution."""
    steps = torch.rand(shape) * (len(quantiles) - 1)
    table, below = torch.tensor([*quantiles, quantiles[-1]]), steps.long()
    return torch.lerp(table[below], table[below + 1], steps - below).to(dtype)


def spread(vector: Tensor, varied: bool) -> Tensor:
    """In half of the varied draws, half of its values lie far off on the other side of zero.

    Trained values for each head differ far more than initial ones. A fresh recurrence may forget
    so quickly that a kernel which drops its state would pass.
    """
    is_far = (torch.rand(vector.shape) < 0.5) & (torch.rand(()) < 0.5 * varied)
    return torch.where(is_far, -2 * vector, vector)


def integers(
    shape: Sequence[int], dtype: torch.dtype, low: int, high: int, also: int | None = None
) -> Tensor:
    """Both ends are included. Some are `also` instead, but not the last."""
    drawn = torch.randint(low, high + 1, tuple(shape))
    if also is not None:
        drawn.view(-1)[:-1].masked_fill_(torch.rand(drawn.numel() - 1) < _IGNORED, also)
    return drawn.to(dtype)


def distinct(shape: Sequence[int], dtype: torch.dtype, low: int, high: int) -> Tensor:
    """No number is twice in a row of the last axis."""
    order = torch.rand(*shape[:-1], high - low + 1).argsort(-1)
    return (order.narrow(-1, 0, shape[-1]) + low).to(dtype).contiguous()


def offsets(shape: Sequence[int], dtype: torch.dtype, first: int, last: int) -> Tensor:
    drawn = torch.randint(first, last + 1, tuple(shape)).sort().values
    drawn[0], drawn[-1] = first, last
    return drawn.to(dtype)


def mask(
    shape: Sequence[int],
    dtype: torch.dtype,
    on: float = 1,
    off: float = 0,
    empty_rows: bool = False,
) -> Tensor:
    """Each row has a stretch with holes, as padding on either side leaves."""
    columns, places = shape[-1], torch.arange(shape[-1])
    ends = torch.randint(columns, (*shape[:-1], 2)).sort().values
    first = ends[..., :1] * (torch.rand(*shape[:-1], 1) < 0.5)
    kept = (first <= places) & (places <= ends[..., 1:]) & (torch.rand(shape) > _HOLES)
    kept |= places == ends[..., 1:]
    if len(shape) > 1 and shape[-2] > 1:  # So that a corner of it has no empty row either.
        kept |= places == torch.arange(shape[-2])[:, None]
    if empty_rows:
        kept &= torch.rand(*shape[:-1], 1) > _HOLES
    return torch.full(shape, off, dtype=dtype).masked_fill(kept, on)


def recorded(shape: Sequence[int], dtype: torch.dtype, text: str) -> Tensor:
    """The values that the model had, from `as_text`."""
    values, counts = json.loads(zlib.decompress(base64.b64decode(text)))
    whole = torch.empty(shape, dtype=dtype)
    runs = torch.tensor(values, dtype=dtype)
    return runs.repeat_interleave(torch.tensor(counts), output_size=whole.numel()).view(shape)


def as_text(tensor: Tensor) -> str:
    runs = [part.tolist() for part in tensor.flatten().unique_consecutive(return_counts=True)]
    return base64.b64encode(zlib.compress(json.dumps(runs).encode())).decode()


def strided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """`tensor` has size 1 where the stride is 0."""
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor).as_strided(shape, strides)


def adapted_to(tensors: Sequence[Tensor], value: Any) -> Any:
    """An attribute that names a device or a float dtype follows the tensors that are given."""
    if isinstance(value, torch.device):
        return tensors[0].device
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if isinstance(value, torch.dtype) and value.is_floating_point and floats:
        return torch.float64 if all(one.element_size() == 8 for one in floats) else value
    return value


class Choices(TorchFunctionMode):
    """Keeps the indices that each `topk` gives."""

    def __init__(self) -> None:
        super().__init__()
        self.indices: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            self.indices.append(result[1])
        return result


@contextmanager
def autocast(like: Tensor, dtype: torch.dtype) -> Iterator[None]:
    """On the device that `like` is really on."""
    with torch._C.DisableTorchFunction():
        kind = "cuda" if like.is_cuda else "cpu"
    with torch.autocast(kind, dtype):
        yield
