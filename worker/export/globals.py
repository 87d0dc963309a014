"""Finds the tensors that a file's code can read without being given them."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

_DEEPEST = 8


def tensor_holders(module: ModuleType) -> list[str]:
    """The globals that hold a tensor, however indirectly, or that are waiting for a value."""
    return [
        name
        for name, value in _globals_of(module)
        if value is None
        or (isinstance(value, dict | list) and not value)
        or any(_tensors_below(value, name, module, set()))
    ]


def global_leaves(module: ModuleType) -> dict[str, torch.Tensor]:
    """Its tensors that could have a gradient, by the path that they have in the original."""
    found: dict[torch.Tensor, str] = {}
    for name, value in sorted(_globals_of(module), key=lambda pair: pair[0]):
        for path, tensor in _tensors_below(value, name.removesuffix("_original"), module, set()):
            if tensor.is_leaf and tensor.is_floating_point():
                found.setdefault(tensor, path)
    return {path: tensor for tensor, path in found.items()}


def _globals_of(module: ModuleType) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(module).items() if not name.startswith("__")]


def _tensors_below(
    value: Any, path: str, module: ModuleType, seen: set[int], depth: int = _DEEPEST
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for name, held in _held_by(value, module).items():
            yield from _tensors_below(held, f"{path}.{name}", module, seen, depth - 1)


def _held_by(value: Any, module: ModuleType) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if not (isinstance(value, torch.nn.Module | SimpleNamespace) or _is_the_users(value)):
        return {}
    held = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("__")}
    if isinstance(value, FunctionType):
        code, cells = value.__code__, value.__closure__ or ()
        held |= dict(zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True))
        if value.__globals__ is not vars(module):  # The file's own are listed by their names.
            held |= {name: value.__globals__.get(name) for name in code.co_names}
    return held


def _is_the_users(value: Any) -> bool:
    """Their files lie in the runner's folder."""
    if not isinstance(value, ModuleType):
        value = sys.modules.get(str(getattr(value, "__module__", None)))
    file = getattr(value, "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.startswith(str(Path.cwd()))
