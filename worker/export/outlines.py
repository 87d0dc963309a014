"""Arguments and results as JSON, from which the export writes its record."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flopsmith.protocol.codec import Message
from flopsmith.worker.tensors import dtype_name


class NoOperator(Exception):
    """Says why the call cannot become an op."""


def outline(value: Any, tensor: Callable[[torch.Tensor], Message] | None = None) -> Message:
    if isinstance(value, torch.Tensor):
        spec = {"text": dtype_name(value.dtype), "shape": value.shape, "strides": value.stride()}
        return tensor(value) if tensor else {"kind": "tensor", **spec}
    if type(value) is dict and all(type(key) is str for key in value):
        items = [outline(each, tensor) for each in value.values()]
        return {"kind": "dict", "keys": list(value), "items": items}
    if type(value) in (tuple, list, torch.Size):
        kind = "list" if isinstance(value, list) else "tuple"
        return {"kind": kind, "items": [outline(each, tensor) for each in value]}
    if isinstance(value, torch.dtype):
        return {"kind": "dtype", "text": dtype_name(value)}
    if value is None or type(value) in (bool, int, float, str):
        return {"kind": "value", "value": value}
    raise NoOperator(f"an op can neither take nor return a {type(value).__name__}")


def outline_parameter(parameter: inspect.Parameter) -> Message:
    default = None if parameter.default is parameter.empty else outline(parameter.default)
    return {"name": parameter.name, "kind": parameter.kind.name, "default": default}


def form_of(value: Any) -> Any:
    """Equal for calls that one op can take."""
    if isinstance(value, dict):
        return {key: form_of(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [form_of(each) for each in value]
    return _schema_type(value) or repr(value)


def named_inputs(value: Any, name: str = "") -> Iterator[tuple[str, str, Any]]:
    """The name, type and value of each input of the op."""
    if isinstance(value, dict | tuple | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_inputs(each, f"{name}_{key}" if name else str(key))
    elif kind := _schema_type(value):
        yield re.sub(r"[^A-Za-z0-9_]", "_", name), kind, value


def _schema_type(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return "torch.Tensor"
    return type(value).__name__ if type(value) in (int, float) else None
