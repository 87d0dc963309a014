"""The tests that every binding's guard makes. A binding carries a copy of this file's code."""

import hashlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

_ABSENT = object()
_TENSORS = (torch.Tensor, torch.nn.Parameter)


def _equals(value: Any, wanted: Any) -> bool:
    return not isinstance(value, torch.Tensor) and bool(value == wanted)


def _is_named(thing: Any, module: str, name: str) -> bool:
    """An empty `module` is the app's own file, which may have been imported under any name."""
    if getattr(thing, "__qualname__", None) != name:
        return False
    return bool(thing.__module__ == module) if module else True


def _is_plain(module: Any) -> bool:
    """Whether calling it runs its class's `forward`, or one that was verified, and nothing else."""
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if module._backward_hooks or module._backward_pre_hooks:
        return False
    return "forward" not in module.__dict__ or getattr(module.forward, "same_results", False)


def _has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return True
    return bool(hooks._global_backward_hooks) or bool(hooks._global_backward_pre_hooks)


def _is_tensor(value: Any, dtype: torch.dtype, rank: int) -> bool:
    is_dense = type(value) in _TENSORS and value.layout == torch.strided and not value.is_nested
    return is_dense and value.dtype == dtype and value.dim() == rank


def _is_strided(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    for at, stride in enumerate(strides):
        if tensor.shape[at] != 1 and tensor.stride(at) != stride:
            return False
    return True


def _is_misaligned(tensors: Sequence[torch.Tensor]) -> bool:
    """Asking for an address would count as a write. A compiled graph has no offsets yet."""
    if torch.compiler.is_compiling():
        return False
    return any(one.storage_offset() * one.element_size() % 16 for one in tensors)


def _means(named: torch.device, device: torch.device) -> bool:
    """Whether a tensor that is made on `named`, which may have no index, lands on `device`."""
    return named == device or torch.empty(0, device=named).device == device


def _autocast(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _digest(space: dict[str, Any], name: str) -> str | None:
    """Of the source of a function and its decorators, or of a global's value."""
    first, *others = name.split(".")
    found = space.get(first, _ABSENT)
    for part in others:
        found = inspect.getattr_static(found, part, _ABSENT)
    found = getattr(found, "fget", getattr(found, "__func__", found))
    if found is _ABSENT:
        return None
    texts = [] if callable(found) else [repr(getattr(found, "__dict__", found))]
    while callable(found):
        if inspect.isfunction(found) and not getattr(found, "same_results", False):
            try:
                texts += inspect.getsource(found.__code__).split()
            except OSError:
                return None
        found = getattr(found, "__wrapped__", None)
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()[:12]


def _home(target: Any) -> dict[str, Any]:
    """The globals of a function, or of a module's `forward`."""
    function = type(target).forward if isinstance(target, torch.nn.Module) else target
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return dict(getattr(function, "__globals__", {}))


def _is_unchanged(target: Any, sources: dict[tuple[str, str], str]) -> bool:
    """Whether the functions that ran are as they were. One that is not loaded is not patched."""
    parts = target.modules() if isinstance(target, torch.nn.Module) else [target]
    homes = [
        *map(_home, {type(part): part for part in parts}.values()),
        vars(sys.modules["__main__"]),
    ]
    for (module, name), digest in sources.items():
        spaces = (
            homes if not module else [vars(sys.modules[module])] if module in sys.modules else []
        )
        if spaces and all(_digest(space, name) != digest for space in spaces):
            return False
    return True
