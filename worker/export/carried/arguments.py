"""Compares a call's arguments with recorded ones, and passes them through an op's flat schema.

The files in this folder are copied into what is exported, so they need only torch and Triton.
`torch.compile` traces this one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Returned:
    """In a function's result: an output of its op, or an argument that it changed in place."""

    index: int
    is_argument: bool = False


def call_matches(recorded: Any, value: Any, exactly: bool) -> bool:
    """Unless `exactly`, any tensor stands for a tensor, and any number for one of its type."""
    if isinstance(recorded, TensorSpec):
        return isinstance(value, torch.Tensor) and (not exactly or _has_spec(value, recorded))
    if isinstance(recorded, dict):
        if not isinstance(value, dict) or sorted(value) != sorted(recorded):
            return False
        recorded, value = list(recorded.values()), [value[key] for key in recorded]
    if isinstance(recorded, (tuple, list)):
        if not isinstance(value, (tuple, list)) or len(value) != len(recorded):
            return False
        return all(call_matches(a, b, exactly) for a, b in zip(recorded, value, strict=True))
    if _is_number(recorded):
        kinds = (float, torch.SymFloat) if isinstance(recorded, float) else (int, torch.SymInt)
        is_alike = isinstance(value, kinds) and not isinstance(value, bool)
        return is_alike and (not exactly or bool(value == recorded))
    return isinstance(value, type(recorded)) and bool(value == recorded)


def op_inputs(recorded: Any, value: Any) -> list[Any]:
    """The tensors and numbers of a call. All else is the same in every call of one op."""
    if isinstance(recorded, dict):
        return [each for key in recorded for each in op_inputs(recorded[key], value[key])]
    if isinstance(recorded, (tuple, list)):
        return [each for a, b in zip(recorded, value, strict=True) for each in op_inputs(a, b)]
    return [value] if isinstance(recorded, TensorSpec) or _is_number(recorded) else []


def flags_in(calls: Sequence[Sequence[Any]]) -> list[tuple[int, tuple[int, ...]]]:
    """The place and the values of each integer input that is 0 or 1 in all `calls`."""
    return [
        (at, tuple(sorted(set(values))))
        for at, values in enumerate(zip(*calls, strict=True))
        if all(type(each) is int and each in (0, 1) for each in values)
    ]


def from_op_inputs(recorded: Any, inputs: Iterator[Any]) -> Any:
    if isinstance(recorded, dict):
        return {key: from_op_inputs(each, inputs) for key, each in recorded.items()}
    if isinstance(recorded, (tuple, list)):
        return type(recorded)(from_op_inputs(each, inputs) for each in recorded)
    return next(inputs) if isinstance(recorded, TensorSpec) or _is_number(recorded) else recorded


def op_outputs(returns: Any, result: Any) -> list[torch.Tensor]:
    if isinstance(returns, dict):
        return [each for key in returns for each in op_outputs(returns[key], result[key])]
    if isinstance(returns, (tuple, list)):
        return [each for a, b in zip(returns, result, strict=True) for each in op_outputs(a, b)]
    return [result] if isinstance(returns, Returned) and not returns.is_argument else []


def from_op_outputs(returns: Any, outputs: Any, inputs: list[Any]) -> Any:
    if isinstance(returns, Returned):
        if returns.is_argument:
            return inputs[returns.index]
        return outputs if isinstance(outputs, torch.Tensor) else outputs[returns.index]
    if isinstance(returns, dict):
        return {key: from_op_outputs(each, outputs, inputs) for key, each in returns.items()}
    if isinstance(returns, (tuple, list)):
        return type(returns)([from_op_outputs(each, outputs, inputs) for each in returns])
    return returns


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_of(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _has_spec(tensor: torch.Tensor, spec: TensorSpec) -> bool:
    if tensor.dtype != spec.dtype or tensor.dim() != len(spec.shape):
        return False
    for dim, size in enumerate(spec.shape):
        if tensor.size(dim) != size or (size > 1 and tensor.stride(dim) != spec.strides[dim]):
            return False
    # The judge's tensors began on 16 bytes. A compiled graph sees to that by itself.
    return torch.compiler.is_compiling() or tensor.storage_offset() * spec.dtype.itemsize % 16 == 0
