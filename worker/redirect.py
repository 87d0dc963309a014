"""Lets code that names "cuda" run on `cpu` or `meta` tensors, unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

_GPU = torch.device("cuda", 0)
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Redirect(TorchFunctionMode):
    """Sends what is meant for "cuda" to `device`. If `pretending`, says that it got there."""

    def __init__(self, device: str, pretending: bool = True) -> None:
        super().__init__()
        self._device, self._pretending = device, pretending

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self._device)
        attribute = getattr(func, "__self__", None)
        if self._pretending and attribute is Tensor.is_cuda:
            return True
        if self._pretending and attribute is Tensor.device:
            return _GPU
        if func is not torch.device:
            args = [self._redirected(each) for each in args]
            kwargs = {name: self._redirected(each) for name, each in (kwargs or {}).items()}
        with self._in_backward() if func in _BACKWARD_PASSES else nullcontext():
            return func(*args, **(kwargs or {}))

    def _redirected(self, value: Any) -> Any:
        names_gpu = isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"
        return self._device if names_gpu else value

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        """A mode is off inside the function that it handles, and so in every `backward`."""
        real = BackwardCFunction.apply

        def apply(node: Any, *gradients: Any) -> Any:
            with self:
                return real(node, *gradients)  # type: ignore[no-untyped-call]

        with patch.object(BackwardCFunction, "apply", apply):
            yield


def real_device(tensor: Tensor) -> torch.device:
    with torch._C.DisableTorchFunction():
        return tensor.device
