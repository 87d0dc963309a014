"""Finds out whether autocast makes a difference that the judge, with autocast off, has not seen."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.export.runtime.task_calls import TaskCall, inference
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.tensors import map_tensors, tensors_in
from flopsmith.worker.triton_api.hooks import given_grids

_Dtypes = list[torch.dtype]


def autocast_matters(original: Any, winner: Any, calls: list[TaskCall], on_gpu: bool) -> bool:
    """Whether it changes a dtype that the original returns, or any dtype inside the winner.

    `original` and `winner` are modules. True also for code that cannot be followed to find out.
    """
    by_dtypes = {
        repr([call.names, [tensor.dtype for tensor in tensors_in(call.arguments())]]): call
        for call in calls
    }
    try:
        for call in by_dtypes.values():
            found = [
                (_dtypes(original, call, dtype, on_gpu)[0], _dtypes(winner, call, dtype, on_gpu)[1])
                for dtype in (None, torch.bfloat16, torch.float16)
            ]
            if found.count(found[0]) < len(found):
                return True
    except Exception:
        return True
    return False


def _dtypes(
    module: Any, call: TaskCall, autocast: torch.dtype | None, on_gpu: bool
) -> tuple[_Dtypes, _Dtypes]:
    """Of its outputs, and of all operators' results. A GPU's autocast differs from the CPU's."""
    caller, arguments, seen = Caller(module), call.arguments(), _Results()
    if on_gpu:
        with _autocast(autocast), seen:
            result = inference(caller, arguments)
        return [tensor.dtype for tensor in tensors_in(result)], seen.dtypes

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    with call.surroundings(), caller.bound(arguments):  # A module is built on the CPU.
        pass
    with FakeTensorMode(allow_non_fake_inputs=True), given_grids(lambda *_: lambda *_, **__: None):
        fakes = map_tensors(fake, arguments)
        with (
            _autocast(autocast),
            seen,
            torch.no_grad(),
            caller.bound(fakes, built_for="cpu") as run,
        ):
            result = run()
    return [tensor.dtype for tensor in tensors_in(result)], seen.dtypes


@contextmanager
def _autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """`torch.autocast` would turn itself off on a machine without a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", dtype is not None)
    torch.set_autocast_dtype("cuda", dtype or before)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


class _Results(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: _Dtypes = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.dtypes += [tensor.dtype for tensor in tensors_in(result)]
        return result
