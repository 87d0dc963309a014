"""Tells the compiler the shapes of an op's outputs, by running its host code without launches."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from flopsmith.worker.export.carried.arguments import TensorSpec, tensors_of
from flopsmith.worker.export.carried.launching import launches


def output_shapes(run: Callable[..., Any], *inputs: Any) -> Any:
    """`inputs` are fake tensors, whose sizes may be symbols."""
    symbols = _symbols_of_values(tensors_of(inputs)[0])
    earlier = len(symbols)
    outputs = _without_launches(run, inputs)
    if len(symbols) > earlier:
        needed = free_symbols(tensors_of(outputs))
        symbols[earlier:] = [each for each in symbols[earlier:] if each in needed]
    return outputs


def _without_launches(run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    with launches("skipped"):
        with suppress(Exception):
            return run(*inputs)
        # Host code that asks for a pointer, a value or a plain int needs real tensors.
        device = tensors_of(inputs)[0].device
        specs = tree_map_only(torch.Tensor, _spec_of, [with_fixed_sizes(each) for each in inputs])
        with _disable_current_modes():
            real = tree_map_only(TensorSpec, lambda each: _empty(each, device), specs)
            for each in tensors_of(real):
                each.untyped_storage().fill_(0)  # type: ignore[attr-defined]
            outputs = tree_map_only(torch.Tensor, _spec_of, run(*real))
    return tree_map_only(TensorSpec, lambda each: _empty(each, device), outputs)


def with_fixed_sizes(value: Any) -> Any:
    """Asking for a symbolic size as an int pins it, so that host code sees plain numbers."""
    if isinstance(value, torch.Tensor):
        _spec_of(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def _symbols_of_values(tensor: Any) -> list[Any]:
    """Each `.item()` adds one, and the compiler refuses any that no output's shape has."""
    shape_env = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    return getattr(shape_env, "pending_fresh_unbacked_symbols", [])


def _spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tensor.dtype, tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())))


def _empty(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
