"""What a task needs whatever the kernel, read from its reference on tensors without values."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from flopsmith.protocol.referee import Work
from flopsmith.worker.operators import flop_counter, name_of, role_of
from flopsmith.worker.referee.device_asserts import CheckedOperands
from flopsmith.worker.referee.inputs import tensor_names
from flopsmith.worker.runtime.calls import signature_of
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, describe, span, tensors_in
from flopsmith.worker.training import completed, needs_gradients
from flopsmith.worker.transforms import PATTERNS


@dataclass
class WorkCounter:
    """Adds up the bytes and FLOPs of the reference's calls."""

    input_bytes: int = 0
    redundant_bytes: int = 0
    output_bytes: int = 0
    matrix_flops: int = 0
    operators: list[str] = field(default_factory=list)
    steps: list[tuple[int, int]] = field(default_factory=list)
    """For each operator, the bytes that it reads and writes, and its matrix FLOPs."""
    signature: str = ""
    reread_bytes: int = 0
    wrt: list[str] = field(default_factory=list)

    def total(self) -> Work:
        sizes = (self.input_bytes, self.redundant_bytes, self.output_bytes)
        return Work(*sizes, self.matrix_flops, self.operators, self.steps, self.reread_bytes)

    def add(self, task: Task, arguments: Arguments) -> None:
        """The reference may change `arguments`. Of a Triton original, a dry run tells the rest."""
        is_training = task.mode == "training" and needs_gradients(arguments)
        if is_training:
            arguments = completed(task.reference, arguments) if task.reference else arguments
            self.wrt = list(arguments[-1]["wrt"])
            self.reread_bytes += max(map(_bytes, tensors_in(arguments[:-1])))
        inputs = tensors_in(arguments)
        self.input_bytes += sum(map(_bytes, inputs))
        named = zip(tensor_names(task, arguments), inputs, strict=True)
        halves = (_bytes(t) // 2 for name, t in named if task.domains.get(name) in PATTERNS)
        self.redundant_bytes += sum(halves)
        if task.original:
            self.signature = self.signature or signature_of(arguments)
        if task.reference is None:
            return
        versions = [tensor._version for tensor in inputs]
        counter = flop_counter()
        causal, checked = _CausalAttention(), CheckedOperands()  # type: ignore[no-untyped-call]
        with checked, causal, counter, _Operators(self, counter, causal):
            result = task.reference(*arguments)
        mutated = [t for t, version in zip(inputs, versions, strict=True) if t._version != version]
        self.output_bytes += sum(map(_bytes, tensors_in([result, mutated])))
        self.matrix_flops = sum(flops for _, flops in self.steps)
        if is_training:
            result, gradients = result
            self._note_gradients(tensors_in(gradients), tensors_in(arguments[-1].get("upstream")))
        given = arguments[:-1] if task.is_described else arguments
        self.signature = self.signature or f"run{describe(given)} -> {describe(result)}"

    def _note_gradients(self, gradients: list[torch.Tensor], upstream: list[torch.Tensor]) -> None:
        """One may be the very tensor of another, or an upstream one, as for the terms of a sum."""
        for at, gradient in enumerate(gradients):
            alike = (one for one in (*upstream, *gradients[:at]) if one.shape == gradient.shape)
            self.redundant_bytes += _bytes(gradient) * any(True for _ in alike)


def _bytes(tensor: torch.Tensor) -> int:
    return min(tensor.numel(), span(tensor.shape, tensor.stride())) * tensor.element_size()


class _Operators(TorchDispatchMode):
    def __init__(
        self, work: WorkCounter, counter: FlopCounterMode, causal: "_CausalAttention"
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work, self._counter, self._causal = work, counter, causal

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        role, before = role_of(func), self._counter.get_total_flops()
        result = func(*args, **(kwargs or {}))
        if role in ("copy", "compute"):
            flops = (self._counter.get_total_flops() - before) * self._causal.needed_share
            self._work.operators.append(name_of(func))
            self._work.steps.append((sum(map(_bytes, tensors_in([args, result]))), round(flops)))
        return result


class _CausalAttention(TorchFunctionMode):
    """Knows the share of causal attention that is needed. PyTorch's counter takes all of it."""

    needed_share = 1.0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if func is torch.nn.functional.scaled_dot_product_attention and given.get("is_causal"):
            rows, columns = given["query"].shape[-2], given["key"].shape[-2]
            side = min(rows, columns)
            kept = side * (side + 1) / 2 + (rows - side) * columns
            self.needed_share = kept / max(rows * columns, 1)
        try:
            return func(*args, **kwargs)
        finally:
            self.needed_share = 1.0
