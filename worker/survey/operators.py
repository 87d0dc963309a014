"""Watches the device work that a wrapper leaves to PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.survey.buffers import Buffers, tensors_in

_FREE = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "lift_fresh")
# These take a tensor only for its shape or to overwrite it.
_IGNORE_FIRST = ("fill_", "zero_", "copy_")
_PRODUCTS = ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv")


class OperatorWatch(TorchDispatchMode):
    def __init__(self, buffers: Buffers, on_operator: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers = buffers
        self._on_operator = on_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        writes = self._sizes(result)
        if writes and not is_view and not name.startswith(_FREE):
            shape_only = name in _IGNORE_FIRST or name.endswith("_like") or name.startswith("new_")
            reads = self._sizes(args[1:] if shape_only else args)
            flops = 2 * result.numel() * tensors_in(args)[-2].shape[-1] if name in _PRODUCTS else 0
            self._on_operator(
                {"name": name, "reads": reads, "writes": writes, "matrix_flops": flops}
            )
        return result

    def _sizes(self, values: Any) -> dict[int, int]:
        return {
            self._buffers.index(tensor): _distinct_bytes(tensor)
            for tensor in tensors_in(values)
            if tensor.is_meta and tensor.numel()
        }


def _distinct_bytes(tensor: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
