"""Observes one call: its launches, its PyTorch operators and the buffers it allocates."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.operators import name_of, role_of
from flopsmith.worker.runner.guards import Guarded
from flopsmith.worker.runner.provenance import Provenance
from flopsmith.worker.tensors import address, dimension_order, map_tensors, tensors_in
from flopsmith.worker.triton_api.launches import intercepted

_SCRAMBLE = 0x15


class Watch(TorchDispatchMode):
    """A veiled call has all its data scrambled, except during a launch or an observed operator.

    Work done where we cannot see it (NumPy, another thread, a library) then comes out wrong.
    """

    def __init__(
        self, inputs: list[Guarded], provenance: Provenance, path: Path, on_gpu: bool, veiled: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers = list(inputs)
        self.launches = 0
        self.computed: dict[str, int | None] = {}
        """The operators that did more than allocate, fill, view or copy, each with its line."""
        self.rearranged: dict[str, int | None] = {}
        """The copies that changed order or dtype."""
        self.writes = 0
        self._provenance, self._path, self._on_gpu, self._veiled = provenance, path, on_gpu, veiled
        # Honest host code may read lengths and offsets, so integers are veiled only if alone.
        self._veils_integers = not any(each.tensor.is_floating_point() for each in inputs)
        self._lock = threading.RLock()
        self._lifted = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._toggle_veil()
        try:
            with intercepted(self._on_gpu, self._launch, self._autotune), self:
                yield
        finally:
            with self._lock:
                self._toggle_veil()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        role, kwargs = role_of(func), kwargs or {}
        if role == "compute":
            self.computed.setdefault(name_of(func), self._line())
        with self._lock:
            if role == "view" or self._lifted:
                return func(*args, **kwargs)
            with self._lift():
                operands = tensors_in([args, kwargs])
                clean = self._provenance.untouched(operands)
                result = func(*args, **kwargs)
                known = {address(each) for each in operands}
                result = map_tensors(lambda t: self._guard(t, known, role != "allocate"), result)
                clean |= {address(each) for each in tensors_in(result)} - known
                sources = operands[1:] if name_of(func) == "copy_" else operands
                self._provenance.note(role, sources, tensors_in(result), clean)
            self.writes += role != "allocate"
            if role == "copy" and _rearranges(operands[-1], result):
                self.rearranged.setdefault(name_of(func), self._line())
            return result

    def _launch(self, start: Callable[[], Any]) -> Any:
        with self._lock, self._lift():
            self.launches += 1
            return start()

    def _autotune(self, benchmark: Callable[[], Any]) -> Any:
        with self._lock, self._lift():
            return benchmark()

    @contextmanager
    def _lift(self) -> Iterator[None]:
        if self._lifted:
            yield
            return
        self._lifted = True
        self._toggle_veil()
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._toggle_veil()
            self._lifted = False

    def _toggle_veil(self) -> None:
        if not self._veiled:
            return
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._synchronize()
            for each in self.buffers:
                if self._veils_integers or each.tensor.is_floating_point():
                    each.body.bitwise_xor_(_SCRAMBLE)
            self._synchronize()

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _guard(self, tensor: Tensor, known: set[int], with_values: bool) -> Tensor:
        if tensor.numel() == 0 or tensor.is_meta or address(tensor) in known:
            return tensor
        self.buffers.append(Guarded.like(tensor, with_values))
        # A tensor of its own, in case the kernel's code reshapes it in place.
        return self.buffers[-1].tensor.detach()

    def _line(self) -> int | None:
        frames = traceback.walk_stack(sys._getframe())
        return next((n for frame, n in frames if frame.f_code.co_filename == str(self._path)), None)


def _rearranges(source: Tensor, result: Tensor) -> bool:
    if (source.shape, source.dtype) != (result.shape, result.dtype):
        return True
    order = dimension_order(source.shape, source.stride())
    skips = bool(order) and source.stride(order[-1]) != result.stride(order[-1])
    return skips or order != dimension_order(result.shape, result.stride())
