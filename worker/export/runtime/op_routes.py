"""Recognises a plain eager call that has been seen before, so that it can skip the op."""

from collections.abc import Hashable
from typing import Any

import torch

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCALARS = (int, float, bool, str, type(None), torch.dtype)


def plain_call_key(arguments: dict[str, Any]) -> Hashable | None:
    """Equal for calls that every guard treats alike.

    None if anything may want to see an op: autograd, autocast, a tracer, a mode or a subclass.
    """
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or torch._C._get_tracing_state()
    ):
        return None
    return _key_of(arguments.values(), torch.is_grad_enabled())


def _key_of(values: Any, records_gradients: bool) -> Hashable | None:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TENSORS:
            if (records_gradients and value.requires_grad) or value.layout is not torch.strided:
                return None
            offset = value.storage_offset() % 16
            key += value.dtype, value.shape, value.stride(), value.device, offset
        elif kind in _SCALARS:
            key += kind, value
        elif kind in (tuple, list, dict):
            inner = _key_of(value.values() if kind is dict else value, records_gradients)
            if inner is None:
                return None
            key += kind, inner, tuple(value) if kind is dict else None
        else:
            return None
    return tuple(key)
