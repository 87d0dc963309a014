"""Lets code that names "cuda" run on `cpu` or `meta` tensors, unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from flopsmith.protocol.machine import Card

_MEMORY_BYTES = 80 * 2**30


class _Idle(nullcontext[None]):
    """A stream, an event or a device guard, where everything already happens in order."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        return _Idle

    def elapsed_time(self, end: "_Idle") -> float:
        return 1.0


def pretend_gpu(card: Card) -> None:
    """For good, `torch.cuda` answers as if `card` were there."""
    generation = card.target.removeprefix("sm_").removeprefix("gfx")
    amd = card.vendor == "amd"
    major, minor = (
        (int(generation[:-2]), int(generation[-2])) if amd else divmod(int(generation), 10)
    )
    properties = SimpleNamespace(
        name=card.name,
        gcnArchName=card.target,
        major=major,
        minor=minor,
        multi_processor_count=card.units,
        L2_cache_size=card.cache_bytes,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_block=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        total_memory=_MEMORY_BYTES,
        warp_size=64 if amd else 32,
    )
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: properties,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (major, minor),
        "mem_get_info": lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(["Stream", "Event", "current_stream", "default_stream", "stream"], _Idle),
        **dict.fromkeys(["device", "device_of", "set_device", "synchronize"], _Idle),
        **dict.fromkeys(["_DeviceGuard", "empty_cache", "reset_peak_memory_stats"], _Idle),
    }
    vars(torch.cuda).update(stand_ins)
    # For code that torch.compile has written.
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda device: 0)
    vars(torch._C._dynamo.guards).update(
        _empty_strided_cuda=lambda *layout: torch.empty_strided(
            *layout[:2], dtype=layout[2], device="cuda"
        )
    )
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], _Idle))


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
            args = [self._redirected(value) for value in args]
            kwargs = {name: self._redirected(value) for name, value in (kwargs or {}).items()}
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
