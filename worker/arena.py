"""Carries tensors between the referee and a runner, as raw bytes in shared memory."""

import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from flopsmith.protocol.codec import Malformed
from flopsmith.protocol.runner import Argument, Container, Dtype, TensorLayout
from flopsmith.worker.tensors import dtype_name, raw_bytes, span, tensors_in

_ALIGNMENT = 64


class Arena:
    """Holds one value at a time: the reader must copy it out before the next is written."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def write(self, value: Any) -> Argument:
        """Returns the description from which `read` rebuilds the value."""
        return outline(value, self._placer(tensors_in(value)))

    def write_groups(self, groups: Sequence[Sequence[Tensor]]) -> list[list[TensorLayout]]:
        place = self._placer(tensors_in(groups))
        return [[place(tensor) for tensor in group] for group in groups]

    def read(self, description: Argument, device: str) -> Any:
        return rebuild(description, lambda layout: self.tensor(layout, device))

    def tensor(self, layout: TensorLayout, device: str) -> Tensor:
        """Raises `Malformed` for a layout that names no dtype, or lies outside the memory."""
        dtype = _dtype(layout.dtype)
        size = span(layout.shape, layout.strides) * dtype.itemsize
        data = self._window(layout.offset, size).to(device, copy=True)
        elements = data.view(dtype) if size else data.new_empty(0, dtype=dtype)
        return elements.as_strided(layout.shape, layout.strides)

    def _placer(self, tensors: list[Tensor]) -> Callable[[Tensor], TensorLayout]:
        needed = sum(_padded(raw_bytes(tensor).numel()) for tensor in tensors)
        if needed > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, needed)
        offset = 0

        def place(tensor: Tensor) -> TensorLayout:
            nonlocal offset
            data, start = raw_bytes(tensor), offset
            self._window(start, data.numel()).copy_(data)
            offset += _padded(data.numel())
            return layout_of(tensor, start)

        return place

    def _window(self, offset: int, size: int) -> Tensor:
        if offset + size > self._bytes.numel():
            if offset + size > (whole := os.fstat(self._descriptor).st_size):
                raise Malformed("a tensor lies outside the shared memory")
            # A runner can make the file far larger than any tensor that it names.
            length = min(whole, 4 * (offset + size))
            mapping = mmap.mmap(self._descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        return self._bytes[offset : offset + size]


def layout_of(tensor: Tensor, offset: int = 0) -> TensorLayout:
    return TensorLayout(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset)


def outline(value: Any, place: Callable[[Tensor], TensorLayout] = layout_of) -> Argument:
    """A value as a message can carry it. Its tensors keep their layout and lose their values."""
    if isinstance(value, Tensor):
        return place(value)
    if isinstance(value, tuple | list):
        items = [outline(item, place) for item in value]
        return Container("list" if isinstance(value, list) else "tuple", items)
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return Container("dict", [outline(item, place) for item in value.values()], tuple(value))
    if isinstance(value, torch.dtype):
        return Dtype(dtype_name(value))
    if isinstance(value, tl.dtype):
        return Dtype(value.name, of_triton=True)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be passed to a kernel")


def rebuild(description: Argument, fetch: Callable[[TensorLayout], Tensor]) -> Any:
    match description:
        case TensorLayout():
            return fetch(description)
        case Container(kind, items, keys):
            values = [rebuild(item, fetch) for item in items]
            if kind == "dict":
                return dict(zip(keys, values, strict=True))
            return values if kind == "list" else tuple(values)
        case Dtype(name, of_triton):
            return tl.dtype(name) if of_triton else _dtype(name)
    return description


def on_meta(layout: TensorLayout) -> Tensor:
    dtype = _dtype(layout.dtype)
    return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device="meta")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Malformed(f"{name!r} is not a dtype")
    return dtype


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
