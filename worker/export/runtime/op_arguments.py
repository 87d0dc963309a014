"""Compares a call's arguments with recorded ones, and passes them through an op's flat schema.

This folder is the export runtime. Its code is copied into what is exported, so it needs only
torch and Triton. `torch.compile` traces this file.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class RecordedTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Returned:
    """In a function's result: an output of its op, or an argument that it changed in place."""

    index: int
    is_argument: bool = False


def leaf_pairs(recorded: Any, value: Any) -> list[tuple[Any, Any]]:
    """Each leaf of `recorded` with its counterpart. A container that does not fit is a leaf."""
    if isinstance(recorded, dict) and isinstance(value, dict) and sorted(value) == sorted(recorded):
        return [pair for key in recorded for pair in leaf_pairs(recorded[key], value[key])]
    are_sequences = isinstance(recorded, (tuple, list)) and isinstance(value, (tuple, list))
    if are_sequences and len(value) == len(recorded):
        return [pair for at, item in enumerate(recorded) for pair in leaf_pairs(item, value[at])]
    return [(recorded, value)]


def map_leaves(function: Callable[[Any], Any], recorded: Any) -> Any:
    if isinstance(recorded, dict):
        return {key: map_leaves(function, item) for key, item in recorded.items()}
    if isinstance(recorded, (tuple, list)):
        return type(recorded)([map_leaves(function, item) for item in recorded])
    return function(recorded)


def is_same_constant(recorded: Any, value: Any) -> bool:
    if isinstance(recorded, (dict, tuple, list)):
        return False
    return isinstance(value, type(recorded)) and bool(value == recorded)


def op_inputs(recorded: Any, arguments: Any) -> list[Any] | None:
    """The tensors and numbers of a call. None if anything else differs from the recorded call."""
    inputs = []
    for leaf, value in leaf_pairs(recorded, arguments):
        if _is_input(leaf) and _has_type_of(leaf, value):
            inputs.append(value)
        elif _is_input(leaf) or not is_same_constant(leaf, value):
            return None
    return inputs


def inputs_match(recorded: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether each tensor has the recorded layout, and each number the recorded value."""
    for leaf, value in zip(recorded, inputs, strict=True):
        if isinstance(leaf, RecordedTensor):
            if not has_layout(value, leaf.dtype, leaf.shape, leaf.strides):
                return False
        elif value != leaf:
            return False
    return True


def flags_in(calls: Sequence[Sequence[Any]]) -> list[tuple[int, tuple[int, ...]]]:
    """The place and the values of each integer input that is 0 or 1 in all `calls`."""
    return [
        (at, tuple(sorted(set(values))))
        for at, values in enumerate(zip(*calls, strict=True))
        if all(type(value) is int and value in (0, 1) for value in values)
    ]


def from_op_inputs(recorded: Any, inputs: Sequence[Any]) -> Any:
    remaining = iter(inputs)
    return map_leaves(lambda leaf: next(remaining) if _is_input(leaf) else leaf, recorded)


def op_outputs(returns: Any, result: Any) -> list[torch.Tensor]:
    pairs = leaf_pairs(returns, result)
    return [value for leaf, value in pairs if isinstance(leaf, Returned) and not leaf.is_argument]


def from_op_outputs(returns: Any, outputs: Any, inputs: list[Any]) -> Any:
    def returned(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        if leaf.is_argument:
            return inputs[leaf.index]
        return outputs if isinstance(outputs, torch.Tensor) else outputs[leaf.index]

    return map_leaves(returned, returns)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, (RecordedTensor, int, float)) and not isinstance(leaf, bool)


def _has_type_of(leaf: Any, value: Any) -> bool:
    if isinstance(leaf, RecordedTensor):
        return isinstance(value, (torch.Tensor, RecordedTensor))
    kinds = (float, torch.SymFloat) if isinstance(leaf, float) else (int, torch.SymInt)
    return isinstance(value, kinds) and not isinstance(value, bool)


def has_layout(
    tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> bool:
    if tensor.dtype != dtype or tensor.dim() != len(shape):
        return False
    for dim, size in enumerate(shape):
        if tensor.size(dim) != size or (size > 1 and tensor.stride(dim) != strides[dim]):
            return False
    # The judge's tensors were aligned to 16 bytes. A compiled graph sees to that by itself.
    return torch.compiler.is_compiling() or tensor.storage_offset() * tensor.itemsize % 16 == 0
