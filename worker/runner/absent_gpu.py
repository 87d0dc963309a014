"""Makes `torch.cuda` answer on a machine that has no GPU."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from flopsmith.worker.wire import Message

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
