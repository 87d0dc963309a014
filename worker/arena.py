"""Carries tensors between the referee and a runner, as raw bytes in shared memory."""

import mmap
import os
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from flopsmith.worker.tensors import dtype_name, raw_bytes, span, tensors_in
from flopsmith.worker.wire import Message

_ALIGNMENT = 64


class Arena:
    """Holds one value at a time: the reader must copy it out before the next is written."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def write(self, value: Any) -> Any:
        """Returns the description from which `read` rebuilds the value."""
        needed = sum(_padded(raw_bytes(tensor).numel()) for tensor in tensors_in(value))
        if needed > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, needed)
        offset = 0

        def place(tensor: Tensor) -> int:
            nonlocal offset
            data, start = raw_bytes(tensor), offset
            self._window(start, data.numel()).copy_(data)
            offset += _padded(data.numel())
            return start

        return encode(value, place)

    def read(self, description: Any, device: torch.device | str) -> Any:
        def fetch(layout: Message) -> Tensor:
            dtype = _dtype(layout["dtype"])
            size = span(layout["shape"], layout["strides"]) * dtype.itemsize
            data = self._window(layout["offset"], size).to(device, copy=True)
            elements = data.view(dtype) if size else data.new_empty(0, dtype=dtype)
            return elements.as_strided(layout["shape"], layout["strides"])

        return decode(description, fetch)

    def _window(self, offset: int, size: int) -> Tensor:
        if offset + size > self._bytes.numel():
            if offset + size > os.fstat(self._descriptor).st_size:
                raise ValueError("a tensor lies outside the shared memory")
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mapping = mmap.mmap(self._descriptor, offset + size, flags)
            self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        return self._bytes[offset : offset + size]


def encode(value: Any, place: Callable[[Tensor], int] = lambda _: 0) -> Any:
    """As JSON. Without `place`, tensors keep their layout and lose their values."""
    if isinstance(value, Tensor):
        layout = {"dtype": dtype_name(value.dtype), "shape": value.shape, "strides": value.stride()}
        return {"tensor": {**layout, "offset": place(value)}}
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [encode(item, place) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, place) for key, item in value.items()}}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, tl.dtype):
        return {"triton_dtype": value.name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be passed to a kernel")


def decode(description: Any, fetch: Callable[[Message], Tensor]) -> Any:
    match description:
        case {"tensor": layout}:
            return fetch(layout)
        case {"tuple": items}:
            return tuple(decode(item, fetch) for item in items)
        case {"list": items}:
            return [decode(item, fetch) for item in items]
        case {"dict": items}:
            return {key: decode(item, fetch) for key, item in items.items()}
        case {"dtype": name}:
            return _dtype(name)
        case {"triton_dtype": name}:
            return tl.dtype(name)
    return description


def on_meta(layout: Message) -> Tensor:
    dtype = _dtype(layout["dtype"])
    return torch.empty_strided(layout["shape"], layout["strides"], dtype=dtype, device="meta")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
