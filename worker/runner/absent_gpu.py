"""Lets code that was written for a GPU run on `cpu` or `meta` tensors, unchanged."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flopsmith.worker.wire import Message

_GPU = torch.device("cuda", 0)
_MEMORY_BYTES = 80 * 2**30


class Redirect(TorchFunctionMode):
    """Sends what is meant for "cuda" to `device`, and says that it got there."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self._device)
        attribute = getattr(func, "__self__", None)
        if attribute is Tensor.is_cuda:
            return True
        if attribute is Tensor.device:
            return _GPU
        if func is not torch.device:
            args = [self._redirected(each) for each in args]
            kwargs = {name: self._redirected(each) for name, each in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))

    def _redirected(self, value: Any) -> Any:
        names_gpu = isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"
        return self._device if names_gpu else value


class _Idle(nullcontext[None]):
    """A stream, an event or a device guard, where everything already happens in order."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        return _Idle

    def elapsed_time(self, end: "_Idle") -> float:
        return 1.0


def pretend_gpu(card: Message) -> None:
    """For good, `torch.cuda` answers as if `card` were there."""
    generation = card["target"].removeprefix("sm_").removeprefix("gfx")
    amd = card["vendor"] == "amd"
    major, minor = (
        (int(generation[:-2]), int(generation[-2])) if amd else divmod(int(generation), 10)
    )
    properties = SimpleNamespace(
        name=card["name"],
        gcnArchName=card["target"],
        major=major,
        minor=minor,
        multi_processor_count=card["units"],
        L2_cache_size=card["cache_bytes"],
        shared_memory_per_block_optin=card["shared_bytes"],
        shared_memory_per_block=card["shared_bytes"],
        shared_memory_per_multiprocessor=card["shared_bytes"],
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
        "get_device_name": lambda device=None: card["name"],
        "get_device_capability": lambda device=None: (major, minor),
        "mem_get_info": lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(["Stream", "Event", "current_stream", "default_stream", "stream"], _Idle),
        **dict.fromkeys(["device", "device_of", "set_device", "synchronize"], _Idle),
    }
    vars(torch.cuda).update(stand_ins)
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], _Idle))
