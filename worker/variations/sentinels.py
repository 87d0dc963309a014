"""Watches PyTorch's operators for the integers that they single out, and for racing writes."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flopsmith.worker.operators import name_of
from flopsmith.worker.tensors import tensors_in

INDEX_DTYPES = (torch.int16, torch.int32, torch.int64)
_OFFSETS = {"eq": [0], "ne": [0], "lt": [-1, 0], "ge": [-1, 0], "le": [0, 1], "gt": [0, 1]}


def around(test: str, operand: int) -> list[int]:
    """The values on each side of a test such as `lt`. Any other test is a minimum or maximum."""
    return [operand + offset for offset in _OFFSETS.get(test, [-1, 0, 1])]


class TestedIntegers(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: set[tuple[int, int]] = set()
        """An input, in the order of `tensors_in`, and a value that it is tested for."""
        self.races = False
        """Whether an operator wrote twice to one place, which a GPU does in any order."""
        self._indices = {at: t for at, t in enumerate(inputs) if t.dtype in INDEX_DTYPES}
        self._known: dict[Tensor, int | None] = {}

    def input_like(self, tensor: Tensor) -> int | None:
        """The input that has these values, or else the only one that has integers."""
        if tensor not in self._known:
            with _disable_current_modes():
                values = tensor.reshape(-1).long()
                alike = [at for at, t in self._indices.items() if values.equal(t.flatten().long())]
            only = list(self._indices) if len(self._indices) == 1 else []
            self._known[tensor] = next(iter(alike or only), None)
        return self._known[tensor]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._indices and any(tensor.dtype in INDEX_DTYPES for tensor in tensors_in(args)):
            # The operator itself explains a bad index better.
            with suppress(IndexError, RuntimeError), _disable_current_modes():
                self._note(name_of(func).rstrip("_"), args)
        return func(*args, **(kwargs or {}))

    def _note(self, name: str, args: Any) -> None:
        match name, args:
            case "eq" | "ne" | "lt" | "le" | "gt" | "ge", (tensor, int(operand)):
                self._add(tensor, around(name, operand))
            case "clamp" | "clamp_min" | "clamp_max", (tensor, *ends):
                self._add(tensor, [v for e in ends if type(e) is int for v in around(name, e)])
            case "nll_loss_forward" | "nll_loss2d_forward", (_, labels, _, _, ignored):
                self._add(labels, [ignored])
            case "embedding", (_, indices, int(padding), *_) if padding >= 0:
                self._add(indices, [padding])
            case "index_put" | "_index_put_impl", (target, indices, Tensor() as new, *adds):
                if not any(adds[:1]) and new.numel() > 1:
                    counts = torch.zeros(target.shape)
                    torch.ops.aten.index_put_(counts, indices, torch.ones(()), True)
                    self.races |= bool((counts > 1).any())
            case "scatter" | "index_copy", (_, int(axis), indices, Tensor()):
                in_order = indices.sort(axis if name == "scatter" else 0).values
                self.races |= bool((in_order.diff(dim=axis * (name == "scatter")) == 0).any())

    def _add(self, tensor: Tensor, values: list[int]) -> None:
        if tensor.dtype in INDEX_DTYPES and (at := self.input_like(tensor)) is not None:
            self.found |= {(at, value) for value in values}
