"""Rounds the operands of a reference's products on the CPU, as a card's libraries do in TF32."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.operators import name_of

_OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "convolution", "_convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    "convolution_backward": (0, 1, 2),
}


class ProductsInTf32(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        places = _OPERANDS.get(name_of(func), ())
        given = (to_tf32(value) if at in places else value for at, value in enumerate(args))
        return func(*given, **(kwargs or {}))


def to_tf32(tensor: Tensor) -> Tensor:
    """To the nearest value with 10 bits of mantissa, if it is fp32."""
    if tensor.dtype != torch.float32:
        return tensor
    rounded = ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, rounded)
