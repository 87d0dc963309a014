"""Watches the device work that a wrapper leaves to PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from flopsmith.worker.analysis.buffers import Buffers
from flopsmith.worker.operators import name_of, role_of
from flopsmith.worker.tensors import tensors_in

_PRODUCTS_WITH_A_VECTOR = ("mv", "addmv")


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
        name, role = name_of(func), role_of(func)
        writes = self._sizes(result)
        if writes and role not in ("view", "allocate"):
            # These take their first tensor only for its shape, or to overwrite it.
            shape_only = role == "fill" or name == "copy_" or name.endswith("_like")
            reads = self._sizes(args[1:] if shape_only else args)
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **(kwargs or {}), out_val=result) if count else 0
            if name in _PRODUCTS_WITH_A_VECTOR:
                flops = 2 * tensors_in(args)[-2].numel()
            work = {"matrix_flops": flops, "precision": _precision(tensors_in(result)[0].dtype)}
            self._on_operator({"name": name, "reads": reads, "writes": writes, **work})
        return result

    def _sizes(self, values: Any) -> dict[int, int]:
        return {
            self._buffers.index(tensor): _distinct_bytes(tensor)
            for tensor in tensors_in(values)
            if tensor.is_meta and tensor.numel()
        }


def _precision(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "f32"
    return "f64" if dtype == torch.float64 else "f16"


def _distinct_bytes(tensor: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
