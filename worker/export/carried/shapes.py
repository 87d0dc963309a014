"""Tells the compiler the shapes of an op's outputs, by running its host code without launches."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from flopsmith.worker.export.carried.arguments import TensorSpec, tensors_of
from flopsmith.worker.export.carried.launching import launches


def output_shapes(run: Callable[..., Any], *inputs: Any) -> Any:
    """`inputs` are fake tensors, whose sizes may be symbols."""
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


def _spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tensor.dtype, tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())))


def _empty(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
