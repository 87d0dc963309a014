"""Gives each storage one number, however many views and launches reach it."""

from typing import Any

import torch

from flopsmith.worker.tensors import dtype_name, tensors_in


class Buffers:
    def __init__(self) -> None:
        self.described: list[dict[str, Any]] = []
        # Holding a storage keeps its id from being used again.
        self._storages: dict[int, tuple[int, torch.UntypedStorage]] = {}

    def index(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages[id(storage)] = (len(self.described), storage)
            dtype = dtype_name(tensor.dtype)
            self.described.append(
                {"role": "intermediate", "bytes": storage.nbytes(), "dtype": dtype}
            )
        return self._storages[id(storage)][0]

    def mark(self, values: Any, role: str) -> None:
        """An input that is also returned stays an input."""
        for tensor in tensors_in(values):
            buffer = self.described[self.index(tensor)]
            if buffer["role"] == "intermediate":
                buffer["role"] = role


def tensor_behind(argument: Any) -> torch.Tensor | None:
    """Of a pointer argument: a tensor, a descriptor or a `triton.reinterpret` wrapper."""
    if isinstance(argument, torch.Tensor):
        return argument
    return tensor_behind(argument.base) if hasattr(argument, "base") else None
