"""When a call gets the winner's own backward pass, and how it does in eager mode."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from flopsmith.worker.export.runtime.op_arguments import RecordedTensor
from flopsmith.worker.export.runtime.op_launches import launches
from flopsmith.worker.tensors import span, tensors_in

FIRST_ORDER_ONLY = (
    "The exported backward pass cannot be differentiated, as create_graph=True asks. Call the "
    "original for a second derivative."
)
Outputs = Callable[[Sequence[Any]], list[Tensor]]
"""One version of the code, from an op's inputs to its outputs."""
_under_autocast: dict[str, Callable[..., bool]] = {}


def needs_only(trains: Sequence[int], inputs: Sequence[Any]) -> bool:
    """Whether plain autograd records the call, and for none but these inputs."""
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    for at, value in enumerate(inputs):
        if isinstance(value, Tensor) and value.requires_grad and at not in trains:
            return False
    return True


def has_static_sizes(inputs: Sequence[Any]) -> bool:
    sizes = [size for v in inputs for size in (v.shape if isinstance(v, Tensor) else [v])]
    return all(has_static_value(size) for size in sizes if not isinstance(size, float))


def under_autograd(winner: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Runs it as it was judged. Its backward pass then raises under `create_graph=True`."""
    tensors = tensors_in(arguments)
    with launches("direct"), without_autocast(tensors):
        result = winner(**arguments)
    for output in tensors_in(result):
        if output.grad_fn and not any(output is tensor for tensor in tensors):
            output.grad_fn.register_prehook(refuse_second_order)
    return result


def refuse_second_order(*_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(FIRST_ORDER_ONLY)


def without_autocast(inputs: Sequence[Any]) -> AbstractContextManager[Any]:
    kind = tensors_in(inputs)[0].device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def watch_autocast(op: str, calls: list[list[Any]], original: Outputs) -> None:
    """Prepares `autocast_changes_dtypes` for an op with these recorded inputs."""

    def tensors(call: list[Any]) -> list[RecordedTensor]:
        return [value for value in call if isinstance(value, RecordedTensor)]

    def results(call: list[Any], device: str, autocast: torch.dtype | None) -> list[torch.dtype]:
        kind, is_on = torch.device(device).type, autocast is not None
        with torch.no_grad(), torch.autocast(kind, autocast, is_on):
            return [output.dtype for output in original(made_up(call, device))]

    def changes(dtypes: tuple[torch.dtype, ...], device: str, autocast: torch.dtype) -> bool:
        alike = [call for call in calls if tuple(one.dtype for one in tensors(call)) == dtypes]
        if not alike:
            return True
        call = min(alike, key=lambda call: sum(math.prod(one.shape) for one in tensors(call)))
        try:
            return results(call, device, autocast) != results(call, device, None)
        except Exception:  # The original will raise for the caller, if it does so for all values.
            return True

    _under_autocast[op] = cache(lambda *given: on_a_new_thread(given[1], lambda: changes(*given)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def autocast_changes_dtypes(op: str, device: torch.device, *dtypes: torch.dtype) -> bool:
    """Of the original's outputs. The first of `dtypes` is autocast's, and the rest the inputs'."""
    return _under_autocast[op](dtypes[1:], str(device), dtypes[0])


def on_a_new_thread(device: str, work: Callable[[], Any]) -> Any:
    """Away from all that the compiler has turned on: fake tensors, tracing, autocast."""

    def on_the_device() -> Any:
        with torch.cuda.device(device) if device.startswith("cuda") else nullcontext():
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_the_device).result()


def made_up(inputs: Sequence[Any], device: str) -> list[Any]:
    """Tensors of these layouts: random floats, and zeros, which are always valid indices."""
    generator = torch.Generator(device)

    def like(layout: Any) -> Tensor:
        values = torch.rand(span(layout.shape, layout.strides), device=device, generator=generator)
        values *= layout.dtype.is_floating_point
        return values.to(layout.dtype).as_strided(layout.shape, layout.strides)

    return [value if isinstance(value, int | float) else like(value) for value in inputs]
