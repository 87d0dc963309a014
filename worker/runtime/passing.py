"""Arguments that the judge holds in one form, and that the function gets in another.

An output buffer is only described, and allocated for each call. So a kernel may fill it or return
new memory, and cannot read anything from it. Packed 4-bit floats are held as bytes, since PyTorch
can neither compare nor convert them.
"""

from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.tensors import map_tensors, tensors_in

_BUFFER, _BYTES = "output buffer", "bytes of"


def held(args: dict[str, Any], buffers: list[str]) -> dict[str, Any] | None:
    """The arguments as the judge holds them. None if that is as they are."""
    if unknown := set(buffers) - {name for name in args if isinstance(args[name], Tensor)}:
        raise TypeError(f'"buffers" names `{min(unknown)}`, which is no tensor in "args"')
    if not buffers and not any(map(_is_packed, tensors_in(args))):
        return None
    return {
        name: {_BUFFER: list(value.shape), "strides": list(value.stride()), "dtype": value.dtype}
        if name in buffers
        else map_tensors(_as_bytes, value)
        for name, value in args.items()
    }


def passed(value: Any, device: torch.device) -> Any:
    """What was `held`, as the function gets it."""
    if isinstance(value, tuple | list):
        return type(value)(passed(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    if _BUFFER in value:
        sizes, strides, dtype = value[_BUFFER], value["strides"], value["dtype"]
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    if _BYTES in value:
        return value[_BYTES].view(value["dtype"])
    return {key: passed(item, device) for key, item in value.items()}


def _is_packed(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float4_e2m1fn_x2


def _as_bytes(tensor: Tensor) -> Any:
    return (
        {_BYTES: tensor.view(torch.uint8), "dtype": tensor.dtype} if _is_packed(tensor) else tensor
    )
