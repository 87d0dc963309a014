"""What a task needs whatever the kernel, read from its reference on tensors without values."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from flopsmith.protocol.referee import Work
from flopsmith.worker.analysis.touched import Touch, touched
from flopsmith.worker.operators import flop_counter, name_of, role_of
from flopsmith.worker.referee.device_asserts import CheckedOperands
from flopsmith.worker.referee.needed_rows import LEAST_BYTES, needed_shares
from flopsmith.worker.referee.oracle import checked_reference
from flopsmith.worker.runtime.calls import signature_of
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, describe, span, tensors_in
from flopsmith.worker.training import completed, needs_gradients
from flopsmith.worker.transforms import PATTERNS

_SELECTING = frozenset({"topk", "sort", "argmax", "nonzero"})
_QUICK_BYTES = 2**28
_QUICK_FLOPS = 2e9

_Touches = dict[torch.UntypedStorage, list[Touch]]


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
    selections: int = 0
    _read: list[int] = field(default_factory=list)
    """Of each input tensor in the latest call."""
    _halved: dict[int, int] = field(default_factory=dict)
    """By place, what other indices might spare of a tensor that is read through indices alone."""
    _held_bytes: int = 0

    @property
    def may_skip_rows(self) -> bool:
        return bool(self.selections and not self.wrt and sum(self._read) >= LEAST_BYTES)

    @property
    def is_quick_on_a_cpu(self) -> bool:
        return self._held_bytes <= _QUICK_BYTES and self.matrix_flops <= _QUICK_FLOPS

    def total(self) -> Work:
        sizes = (self.input_bytes, self.redundant_bytes, self.output_bytes)
        counts = (self.reread_bytes, self.selections)
        return Work(*sizes, self.matrix_flops, self.operators, self.steps, *counts)

    def skip_unneeded(self, task: Task, arguments: Arguments) -> None:
        """Leaves out the rows that reach no output, at the latest call's shape."""
        for at, share in needed_shares(partial(checked_reference, task), arguments).items():
            whole = _bytes(tensors_in(arguments)[at])
            if (needed := round(share * whole)) < self._read[at]:
                self.input_bytes -= self._read[at] - needed
                self.redundant_bytes += needed // 2 - self._halved.get(at, 0)

    def add(self, task: Task, arguments: Arguments) -> None:
        """The reference may change `arguments`. Of a Triton original, a dry run tells the rest."""
        is_training = task.mode == "training" and needs_gradients(arguments)
        if is_training:
            arguments = completed(task.reference, arguments) if task.reference else arguments
            self.wrt = list(arguments[-1]["wrt"])
            self.reread_bytes += max(map(_bytes, tensors_in(arguments[:-1])))
        inputs = tensors_in(arguments)
        self._read = [*map(_bytes, inputs)]
        self.input_bytes += (held := sum(self._read))
        self._held_bytes, named = held, [*zip(task.tensor_names(arguments), inputs, strict=False)]
        halves = (_bytes(t) // 2 for name, t in named if task.domains.get(name) in PATTERNS)
        self.redundant_bytes += sum(halves)
        if task.original:
            self.signature = self.signature or signature_of(arguments)
        if task.reference is None:
            return
        versions = [tensor._version for tensor in inputs]
        counter = flop_counter()
        causal, checked = _CausalAttention(), CheckedOperands()  # type: ignore[no-untyped-call]
        operators = _Operators(self, counter, causal, inputs)
        with checked, causal, counter, operators:
            result = task.reference(*arguments)
        mutated = [t for t, version in zip(inputs, versions, strict=True) if t._version != version]
        self._read = [_part(tensor, operators.reads) for tensor in inputs]
        self.input_bytes -= held - sum(self._read)
        self._halved = {
            at: self._read[at] // 2
            for at, tensor in enumerate(inputs)
            if {touch.is_indexed for touch in operators.reads[tensor.untyped_storage()]} == {True}
        }
        self.redundant_bytes += sum(self._halved.values())
        self.output_bytes += sum(_part(t, operators.writes) for t in tensors_in([result, mutated]))
        self.selections += not _SELECTING.isdisjoint(self.operators) or any(
            not t.is_floating_point() or task.domains.get(name) == "fixed" for name, t in named
        )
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


def _part(tensor: torch.Tensor, touches: _Touches) -> int:
    """The bytes of it that operators touched. All, if it is no input or if none is known to."""
    found = touches.get(tensor.untyped_storage())
    return min(_bytes(tensor), sum(touch.bytes for touch in found)) if found else _bytes(tensor)


class _Operators(TorchDispatchMode):
    def __init__(
        self,
        work: WorkCounter,
        counter: FlopCounterMode,
        causal: "_CausalAttention",
        inputs: list[torch.Tensor],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work, self._counter, self._causal = work, counter, causal
        self.reads: _Touches = {tensor.untyped_storage(): [] for tensor in inputs}
        self.writes: _Touches = {tensor.untyped_storage(): [] for tensor in inputs}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        role, before = role_of(func), self._counter.get_total_flops()
        result = func(*args, **(kwargs or {}))
        if role in ("view", "allocate"):
            return result
        read, written = touched(func, args, result)
        read += [Touch(tensor, _bytes(tensor)) for tensor in tensors_in(kwargs)]
        for touches, found in ((self.reads, read), (self.writes, written)):
            for touch in (touch for touch in found if touch.tensor.layout == torch.strided):
                touches.get(touch.tensor.untyped_storage(), []).append(touch)
        if role != "fill":
            flops = (self._counter.get_total_flops() - before) * self._causal.needed_share
            self._work.operators.append(name_of(func))
            self._work.steps.append((sum(touch.bytes for touch in read + written), round(flops)))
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
