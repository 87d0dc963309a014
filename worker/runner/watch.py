"""Observes one call: its launches, its PyTorch operators and the buffers it allocates."""

import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, inference_mode
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.protocol.runner import CopyKind
from flopsmith.worker.operators import name_of, role_of
from flopsmith.worker.runner.provenance import Provenance
from flopsmith.worker.tensors import (
    address,
    dimension_order,
    flat,
    map_tensors,
    span,
    tensors_in,
)
from flopsmith.worker.triton_api.hooks import intercepted

BAND_BYTES = 16 * 1024

# Each is a NaN in fp16, bf16, fp32 and fp64. They differ from buffer to buffer, so that copying
# one band into another still shows.
_POISONS = itertools.cycle([*range(0x7FF1, 0x7FFF), *range(-15, -1)])


@dataclass(frozen=True)
class Guarded:
    tensor: Tensor
    body: Tensor
    """The tensor's bytes. Writing them does not raise its version, just as a kernel does not."""
    _whole: Tensor
    _band: int

    @classmethod
    def like(cls, model: Tensor, with_values: bool, zero_bands: bool = False) -> "Guarded":
        size = span(model.shape, model.stride()) * model.element_size()
        poison = next(_POISONS)
        halves = BAND_BYTES + (size + 1) // 2
        whole = torch.full((halves,), poison, dtype=torch.int16, device=model.device)
        if zero_bands:
            everything = whole.view(torch.uint8)
            everything[:BAND_BYTES] = everything[BAND_BYTES + size :] = 0
        body = whole.view(torch.uint8)[BAND_BYTES : BAND_BYTES + size]
        # A storage of its own, so that offsets and `as_strided` work as on any new tensor.
        storage = whole.untyped_storage()[BAND_BYTES : BAND_BYTES + size]
        tensor = model.new_empty(0).set_(storage, 0, model.shape, model.stride())
        if with_values:
            flat(tensor).copy_(flat(model))
        return cls(tensor, body, whole, 0 if zero_bands else poison)

    def with_id_of(self, earlier: "Guarded") -> "Guarded":
        """Python gives a new object the `id` of a dead one, which fools a cache keyed by it."""
        is_held = sys.getrefcount(earlier.tensor) > 2 or weakref.getweakrefcount(earlier.tensor)
        if is_held or earlier.tensor._use_count() > 1:  # type: ignore[attr-defined]
            return self
        torch.utils.swap_tensors(earlier.tensor, self.tensor)
        return replace(self, tensor=earlier.tensor)

    @property
    def users(self) -> int:
        return torch._C._storage_Use_Count(self.tensor.untyped_storage()._cdata)

    def breach(self) -> str | None:
        """Which band was written, if any."""
        intact = self._whole.new_full((BAND_BYTES,), self._band).view(torch.uint8)
        everything, end = self._whole.view(torch.uint8), BAND_BYTES + self.body.numel()
        if not torch.equal(everything[:BAND_BYTES], intact[:BAND_BYTES]):
            return "before the start"
        if not torch.equal(everything[end : end + BAND_BYTES], intact[end % 2 :][:BAND_BYTES]):
            return "past the end"
        return None


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with _Unwrap():  # type: ignore[no-untyped-call]
            return function(*arguments)

    return call


class _Unwrap(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if custom := OPDEFS.get(func.name()):
            with self:
                return custom._backend_fns.get("cuda", custom._init_fn)(*args, **kwargs)
        # In inference mode `reshape` and `to` arrive whole, and look like views when they copy.
        if func.namespace == "aten" and _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return func(*args, **kwargs)


def _is_composite(operator: Any) -> bool:
    """One that also has a kernel, as `silu_backward` does, would round more often in parts."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has(_COMPOSITE) and not has(torch._C.DispatchKey.CPU)


_SCRAMBLE = 0x15
_READ = "_local_scalar_dense"
_FREE_READS = 16
_BYTES_BETWEEN_RELEASES = 2**30


class Watch(TorchDispatchMode):
    """A scrambled call has all its data scrambled, except during a launch or an observed operator.

    Work done where we cannot see it (NumPy, another thread, a library) then comes out wrong.
    """

    def __init__(
        self,
        inputs: list[Guarded],
        provenance: Provenance,
        path: Path,
        on_gpu: bool,
        scrambled: bool,
        zero_bands: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers = list(inputs)
        self._idle_users: dict[int, int] = {}
        """For each buffer that the call made, its storage's references when the call has none."""
        self._new_bytes = 0
        self.launches = 0
        self.computed: dict[str, int | None] = {}
        """The operators that did more than allocate, fill, view or copy, each with its line."""
        self.on_constants: set[str] = set()
        """Those that did so on constants, lengths and indices alone, which is a way to fill."""
        self.copies: dict[CopyKind, tuple[str, int | None]] = {}
        """For each kind of copy that changed something, its first operator and line."""
        self._pieces: list[tuple[Tensor, int | None]] = []
        self._reads = 0
        self.writes = 0
        self._provenance, self._path, self._on_gpu, self._scrambled = (
            provenance,
            path,
            on_gpu,
            scrambled,
        )
        self._integers_alone = not any(guarded.tensor.is_floating_point() for guarded in inputs)
        self._zero_bands = zero_bands
        self._lock = threading.RLock()
        self._lifted = False

    @contextmanager
    def watching(self, lean: bool = False) -> Iterator[None]:
        if lean:
            self._lifted, self._scrambled = True, False
        self._toggle_scrambling()
        try:
            with intercepted(self._on_gpu, self._launch, self._autotune), self:
                yield
        finally:
            with self._lock:
                self._toggle_scrambling()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        role, kwargs = role_of(func), kwargs or {}
        with self._lock:
            if role == "view" or self._lifted:
                if role == "compute":
                    self.computed.setdefault(name_of(func), self._line())
                elif name_of(func) == "lift_fresh" and not self._lifted:
                    self._provenance.note_literal(args[0])
                return func(*args, **kwargs)
            with self._lift():
                operands = tensors_in([args, kwargs])
                clean = self._provenance.untouched(operands)
                if role == "compute":
                    self._note_computing(name_of(func), operands, clean)
                result = func(*args, **kwargs)
                known = {address(tensor) for tensor in operands}
                result = map_tensors(lambda t: self._guard(t, known, role != "allocate"), result)
                clean |= {address(tensor) for tensor in tensors_in(result)} - known
                self._provenance.note_constants(role, operands, tensors_in(result), clean)
                sources = operands[1:] if name_of(func) == "copy_" else operands
                self._provenance.note(role, sources, tensors_in(result), clean)
            self.writes += role != "allocate"
            if role == "copy" and self._holds_data(result):
                self._note_copy(name_of(func), operands[-1], result)
            return result

    def note_outputs(self, outputs: list[Tensor]) -> None:
        """A copy into a part of an output has put data in its place, as `cat` would."""
        for piece, line in self._pieces:
            if any(address(piece) == address(o) and piece.numel() < o.numel() for o in outputs):
                self.copies.setdefault("order", ("copy_", line))

    def _note_computing(self, name: str, operands: list[Tensor], clean: set[int]) -> None:
        if name == _READ:
            # A scalar input or a count may go to the host, but not the data, value by value.
            self._reads += 1
            is_datum = operands[0].is_floating_point() and not clean
            if self._reads <= _FREE_READS and not is_datum:
                return
        if self._provenance.constant(operands, clean):
            self.on_constants.add(name)
        else:
            self.computed.setdefault(name, self._line())

    def _note_copy(self, name: str, source: Tensor, result: Tensor) -> None:
        if name == "copy_":
            self._pieces.append((result, self._line()))
        if name == "constant_pad_nd":
            self.copies.setdefault("pad", (name, self._line()))
        elif _reorders(source, result):
            self.copies.setdefault("order", (name, self._line()))
        if source.dtype != result.dtype:
            self.copies.setdefault("cast", (name, self._line()))

    def _holds_data(self, tensor: Tensor) -> bool:
        """Beside floats, integers are lengths and indices, which honest host code may handle."""
        return self._integers_alone or tensor.is_floating_point()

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
        self._toggle_scrambling()
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._toggle_scrambling()
            self._lifted = False

    def _toggle_scrambling(self) -> None:
        if not self._scrambled:
            return
        # Buffers made in inference mode can be written only there.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), inference_mode():
            self._synchronize()
            for guarded in self.buffers:
                if self._holds_data(guarded.tensor):
                    guarded.body.bitwise_xor_(_SCRAMBLE)
            self._synchronize()

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _guard(self, tensor: Tensor, known: set[int], with_values: bool) -> Tensor:
        if tensor.numel() == 0 or tensor.is_meta or address(tensor) in known:
            return tensor
        self._new_bytes += tensor.nbytes
        if self._new_bytes > _BYTES_BETWEEN_RELEASES:
            self._release()
        self.buffers.append(new := Guarded.like(tensor, with_values, self._zero_bands))
        self._idle_users[id(new)] = new.users
        # A tensor of its own, in case the kernel's code reshapes it in place.
        return self.buffers[-1].tensor.detach()

    def _release(self) -> None:
        """Frees the intact buffers that the call has let go of. Together they could fill a card."""
        self._synchronize()
        self._new_bytes, idle = 0, self._idle_users
        self.buffers = [
            held for held in self.buffers if held.users != idle.get(id(held)) or held.breach()
        ]

    def _line(self) -> int | None:
        frames = traceback.walk_stack(sys._getframe())
        return next((n for frame, n in frames if frame.f_code.co_filename == str(self._path)), None)


def _reorders(source: Tensor, result: Tensor) -> bool:
    if source.shape != result.shape:
        return True
    order = dimension_order(source.shape, source.stride())
    skips = bool(order) and source.stride(order[-1]) != result.stride(order[-1])
    return skips or order != dimension_order(result.shape, result.stride())
