"""Counts the memory that a training step holds, with or without values in its tensors."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.protocol.launches import StepMemory
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, tensors_in
from flopsmith.worker.training import forward_only


def memory_of(function: Callable[..., Any], arguments: Arguments) -> StepMemory:
    """Makes the call twice, on copies of the arguments: its forward pass alone, and whole."""
    inputs = map_tensors(copy_of, arguments)
    with _LiveTensors(inputs) as forward:
        outputs = function(*forward_only(inputs))
    saved = forward.bytes - _bytes([*tensors_in(inputs), *outputs])
    del inputs, outputs
    inputs = map_tensors(copy_of, arguments)
    with _LiveTensors(inputs) as step:
        function(*inputs)
    return StepMemory(step.peak_bytes, max(saved, 0))


def _bytes(tensors: list[Tensor]) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


class _LiveTensors(TorchDispatchMode):
    """Follows each storage from the operator that returns it until it is freed."""

    def __init__(self, inputs: Arguments) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes: dict[int, int] = {}
        self._first = tensors_in(inputs)[0]
        self.bytes = self.peak_bytes = 0
        self._follow(inputs)

    def __enter__(self) -> "_LiveTensors":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self._follow(result)
        return result

    def _follow(self, values: Any) -> None:
        for tensor in tensors_in(values):
            if tensor.layout != self._first.layout or tensor.is_cpu != self._first.is_cpu:
                continue
            if (key := id(storage := tensor.untyped_storage())) not in self._sizes:
                weakref.finalize(storage, self._forget, key)
            self.bytes += storage.nbytes() - self._sizes.get(key, 0)
            self._sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.bytes)

    def _forget(self, key: int) -> None:
        self.bytes -= self._sizes.pop(key)
