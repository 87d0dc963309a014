"""Tensors as flat runs of elements, so that any layout can be copied, moved and altered."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]
_MOST_SEPARATE_FLOATS = 8
MOST_CHOICES = 2**20
"""So many indices are never thinned to a sample: other results may be judged by them."""


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first and its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))


def raw_bytes(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


def laid_out_like(tensor: Tensor, elements: Tensor) -> Tensor:
    return elements.as_strided(tensor.shape, tensor.stride())


def rolled(tensor: Tensor, amount: int) -> Tensor:
    return laid_out_like(tensor, flat(tensor).roll(amount) if amount else flat(tensor))


def copy_of(tensor: Tensor, device: torch.device | str | None = None) -> Tensor:
    """Unlike `clone`, this keeps gaps and zero strides."""
    return laid_out_like(tensor, flat(tensor).to(device or tensor.device, copy=True))


def same_bytes(first: Tensor, second: Tensor) -> bool:
    one, other = raw_bytes(first), raw_bytes(second)
    if any(number % 8 for data in (one, other) for number in (len(data), data.storage_offset())):
        return torch.equal(one, other)
    return torch.equal(one.view(torch.int64), other.view(torch.int64))  # Several times as fast.


def is_finite(tensor: Tensor) -> bool:
    # PyTorch has no isfinite for fp8.
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())


def largest_float(tensor: Tensor) -> float:
    """The largest finite magnitude. 0 if it holds no floats."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return 0.0
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max())


def address(tensor: Tensor) -> int:
    """Identifies the storage, which all views of a tensor share."""
    return tensor.untyped_storage().data_ptr()


def views_of(owners: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[int]:
    """The places of the `tensors` that share their memory with one of the `owners`."""
    addresses = {address(owner) for owner in owners if owner.numel()}
    return [at for at, tensor in enumerate(tensors) if address(tensor) in addresses]


def dimension_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions that matter, from the outermost in memory to the innermost."""
    return sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda d: -strides[d])


def sample(tensor: Tensor, seed: int, count: int) -> Tensor:
    """Elements at positions that depend only on the seed and the shape."""
    if tensor.numel() <= (max(count, MOST_CHOICES) if tensor.dtype == torch.int64 else count):
        return tensor.reshape(-1)
    generator = torch.Generator(tensor.device).manual_seed(seed)
    positions = torch.randint(tensor.numel(), (count,), generator=generator, device=tensor.device)
    return tensor.reshape(-1)[positions]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.is_contiguous() else f" with strides {value.stride()}"
        return f"{dtype_name(value.dtype)}{list(value.shape)}{layout}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, dict) and tensors_in(value):
        return f"{{{', '.join(f'{key!r}: {describe(item)}' for key, item in value.items())}}}"
    return repr(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Visits tensors in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    return value


def structure(value: Any) -> str:
    """What a function returned, but for tensors, floats and whether a sequence is a list."""
    value = _as_python(value)
    if isinstance(value, Tensor):
        return "Tensor"
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return f"({', '.join(f'{k}={structure(item)}' for k, item in value._asdict().items())})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(structure, value))})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {structure(value[key])}' for key in sorted(value))}}}"
    is_exact = isinstance(value, int | str | bytes | Enum | torch.dtype | None)
    return repr(value) if is_exact else type(value).__name__


def floats_in(value: Any) -> list[list[float]]:
    """The Python floats in a result. Those of a long sequence stay together."""
    if isinstance(value := _as_python(value), dict):
        return [group for key in sorted(value) for group in floats_in(value[key])]
    if not isinstance(value, tuple | list):
        return [[value]] if isinstance(value, float) else []
    groups = [group for item in value for group in floats_in(item)]
    is_a_series = len(value) > _MOST_SEPARATE_FLOATS and all(len(group) == 1 for group in groups)
    return [[number for (number,) in groups]] if groups and is_a_series else groups


def _as_python(value: Any) -> Any:
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "ndim") else value
