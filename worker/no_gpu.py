"""Lets code that names "cuda" run on `cpu` or `meta` tensors, unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from flopsmith.protocol.machine import Card

_MEMORY_BYTES = 80 * 2**30
_LEGACY_TENSORS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool")


class _Idle(nullcontext[None]):
    """A stream, an event or a device guard, where everything already happens in order."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        return _Idle

    def elapsed_time(self, end: "_Idle") -> float:
        return 1.0


class _MakesCpuGenerators(type):
    """No mode sees a generator being made, so its class needs a stand-in."""

    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if _names_gpu(device) or type(device) is int else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_MakesCpuGenerators):
    pass


def has_gpu() -> bool:
    """False for one that is only pretended."""
    return torch.cuda.is_available() and vars(torch.cuda)["Stream"] is not _Idle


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
        **dict.fromkeys(["init", "set_stream", "reset_max_memory_allocated"], _Idle),
        **dict.fromkeys(["ipc_collect", "reset_accumulated_memory_stats"], _Idle),
        "memory_summary": lambda device=None, abbreviated=False: "",
        "initial_seed": torch.initial_seed,
        **dict.fromkeys(["manual_seed", "manual_seed_all"], torch.default_generator.manual_seed),
        "default_generators": (torch.default_generator,),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _LEGACY_TENSORS},
    }
    vars(torch.cuda).update(stand_ins)
    vars(torch.accelerator).update(synchronize=_Idle)
    # `torch.load` leaves on the CPU what was saved from a GPU, or is mapped to one.
    vars(torch.serialization).update(default_restore_location=lambda storage, location: storage)
    vars(torch).update(
        Generator=_Generator,
        set_autocast_enabled=_on_the_cpu_too(torch._C.set_autocast_enabled),
        set_autocast_dtype=_on_the_cpu_too(torch._C.set_autocast_dtype),
    )
    # For code that torch.compile has written.
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda device: 0)
    vars(torch._C._dynamo.guards).update(
        _empty_strided_cuda=lambda *layout: torch.empty_strided(
            *layout[:2], dtype=layout[2], device="cuda"
        )
    )
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], _Idle))


def _on_the_cpu_too(setter: Callable[..., None]) -> Callable[..., None]:
    """CUDA's autocast passes over CPU tensors, so the CPU's is switched with it."""

    def set_both(*args: Any) -> None:
        setter(*args)
        if args[0] == "cuda":
            setter("cpu", *args[1:])

    return set_both


def _names_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"


def defaults_to_gpu() -> bool:
    """Whether `torch.set_default_device` or `with torch.device` has named the GPU."""
    return _names_gpu(default_device.CURRENT_DEVICE)


_ON_THE_GPU = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", 0)}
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
        if self._pretending:
            attribute = getattr(getattr(func, "__self__", None), "__name__", None)
            if attribute in _ON_THE_GPU:
                return _ON_THE_GPU[attribute]
            if func is Tensor.get_device:
                return 0
        if self._device != "cuda" and func in (Tensor.pin_memory, Tensor.record_stream):
            return args[0] if func is Tensor.pin_memory else None
        if func is torch._scaled_mm and _is_nvfp4_on_the_cpu(*args):
            func = _nvfp4_product
        if func is torch.histc and self._device != "cuda" and not args[0].is_floating_point():
            return func(args[0].double(), *args[1:], **(kwargs or {})).to(args[0].dtype)
        if func is not torch.device:
            args, kwargs = self._redirected_call(func, list(args), dict(kwargs or {}))
        with self._in_backward() if func in _BACKWARD_PASSES else nullcontext():
            return func(*args, **(kwargs or {}))

    def _redirected_call(
        self, func: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        if func is Tensor.type and not _names_gpu(self._device):
            args = [arg.replace(".cuda.", ".") if isinstance(arg, str) else arg for arg in args]
        if func in (Tensor.to, torch._C._nn._parse_to):
            args = ["cuda" if type(arg) is int else arg for arg in args]
        named, makes_a_tensor = kwargs.get("device"), func in default_device._device_constructors()
        if type(named) is int or (named is None and makes_a_tensor and defaults_to_gpu()):
            kwargs["device"] = "cuda"
        if not _names_gpu(self._device):
            kwargs.pop("pin_memory", None)
            if _names_gpu(getattr(kwargs.get("generator"), "device", None)):
                del kwargs["generator"]
        return [*map(self._redirected, args)], {k: self._redirected(v) for k, v in kwargs.items()}

    def _redirected(self, value: Any) -> Any:
        return self._device if _names_gpu(value) else value

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        """A mode is off inside the function that it handles, and so in every `backward`."""
        real = BackwardCFunction.apply

        def apply(node: Any, *gradients: Any) -> Any:
            with self:
                return real(node, *gradients)  # type: ignore[no-untyped-call]

        with patch.object(BackwardCFunction, "apply", apply):
            yield


def _is_nvfp4_on_the_cpu(a: Tensor, *_: Any) -> bool:
    return a.dtype == torch.float4_e2m1fn_x2 and real_device(a).type == "cpu"


def _nvfp4_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`torch._scaled_mm` of 4-bit floats with a scale for every 16, which only a GPU has."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")

    def unpacked(matrix: Tensor, scales: Tensor) -> Tensor:
        pairs = matrix.view(torch.uint8).long()
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
        values = torch.cat([magnitudes.float(), -magnitudes.float()])[codes]
        rows, groups = len(values), values.shape[1] // 16
        # cuBLAS takes the scales in tiles of 128 rows by 4, with rows 32 apart side by side.
        tiles = scales.float().reshape(-(-rows // 128), -(-groups // 4), 32, 4, 4)
        plain = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)
        return values * plain[:rows, :groups].repeat_interleave(16, 1)

    product = unpacked(a, scale_a) @ unpacked(b.t(), scale_b).t()
    return (product if bias is None else product + bias).to(out_dtype)


def real_device(tensor: Tensor) -> torch.device:
    with torch._C.DisableTorchFunction():
        return tensor.device
