"""Lets the CPU run a model of any size: past a budget, large operators compute nothing.

Their results are plain tensors on pages that are never written, and so take no memory. Indices,
masks and counters keep their values, so the step takes the path that it would on a GPU.
"""

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from flopsmith.worker.isolation.limits import runner_memory
from flopsmith.worker.model.census import OnPlainOperators
from flopsmith.worker.model.operator_work import Invocation, bytes_of, plain_tensors
from flopsmith.worker.operators import role_of
from flopsmith.worker.tensors import span

BUILD_BUDGET, STEP_BUDGET = 10.0, 4.0
# Seconds. The budget is spent by these rates and not by a clock, so that a scan repeats.
_FLOPS, _READ_BYTES_PER_S, _WRITTEN_BYTES_PER_S, _DRAWS_PER_S = 6e10, 1e10, 2e9, 8e7
_INTERPRETED_PER_S = 1e6
"""Elements, for a Triton kernel of the app's."""
_SMALL_SECONDS = 0.002
_SMALL_ELEMENTS = 2**14
_NOISY_ELEMENTS = 2**20
_MOST_EXPERTS = 1024
_MEMORY_SHARE = 0.5
_NO_RESERVE = 0x4000


class Hollow(OnPlainOperators):
    def __init__(self, is_needed: bool) -> None:
        super().__init__()
        self._is_needed = is_needed
        self.has_skipped = False
        """In the last `within`. Floats have no meaning from then on."""
        self._seconds_left = 0.0
        self._layouts: dict[object, tuple[Any, list[Tensor]] | None] = {}
        self._most_bytes = _MEMORY_SHARE * runner_memory()

    def within(self, seconds: float) -> AbstractContextManager[Any]:
        self._seconds_left, self.has_skipped = seconds, seconds <= 0
        return self.watching() if self._is_needed else nullcontext()

    def launch(self, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
        seconds = max((tensor.numel() for tensor in tensors), default=0) / _INTERPRETED_PER_S
        with _disable_current_modes():
            return None if self._is_too_much(seconds, 0) else run()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        invocation = Invocation(func, args, kwargs)
        inputs = invocation.inputs
        is_small = inputs and all(tensor.numel() <= _SMALL_ELEMENTS for tensor in inputs)
        is_unreal = any(t.is_meta for t in inputs) or str(kwargs.get("device")) == "meta"
        if is_small or is_unreal or role_of(func) == "allocate":
            return func(*args, **kwargs)
        # Meta kernels are slow, and layers repeat their operators.
        key = func, repr(tree_map_only(Tensor, _layout_of, (args, kwargs)))
        if key not in self._layouts:
            self._layouts[key] = _on_meta(func, args, kwargs)
        if (found := self._layouts[key]) is None or not self._skips(invocation, func, found[0]):
            return func(*args, **kwargs)
        layout, twins = found
        given = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        originals = dict(zip(twins, given, strict=True))
        return tree_map_only(
            Tensor, lambda twin: originals[twin] if twin in originals else _empty(twin), layout
        )

    def _skips(self, invocation: Invocation, func: Any, layout: Any) -> bool:
        results = plain_tensors(layout) or invocation.mutated
        flops = invocation.matrix_flops(layout)
        has_indices = any(tensor.dtype == torch.int64 for tensor in results)
        if has_indices or not (results and results[0].is_floating_point()):
            return False
        written = sum(map(invocation.bytes_written, results))
        read = 0 if invocation.gathers else sum(map(bytes_of, invocation.inputs))
        seconds = flops / _FLOPS + read / _READ_BYTES_PER_S + written / _WRITTEN_BYTES_PER_S
        if torch.Tag.nondeterministic_seeded in func.tags and not flops:
            seconds += results[0].numel() / _DRAWS_PER_S
        return self._is_too_much(seconds, written)

    def _is_too_much(self, seconds: float, written: int) -> bool:
        is_full = resident_bytes() + written > self._most_bytes
        if (is_full or self.has_skipped or seconds > self._seconds_left) and (
            seconds > _SMALL_SECONDS or is_full
        ):
            self.has_skipped = True
            return True
        self._seconds_left -= seconds
        return False


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride() if tensor.layout == torch.strided else (), tensor.dtype


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]] | None:
    """The operator's result without values, and the tensors that stood for its arguments."""
    twins: list[Tensor] = []

    def twin_of(tensor: Tensor) -> Tensor:
        layout = tensor.shape, tensor.stride()
        twins.append(torch.empty_strided(*layout, dtype=tensor.dtype, device="meta"))
        return twins[-1]

    try:
        args, kwargs = tree_map_only(Tensor, twin_of, (args, kwargs))
        if "device" in kwargs or not twins:
            kwargs["device"] = "meta"
        return func(*args, **kwargs), twins
    except Exception:  # Its result's shape depends on values. A real error comes again.
        return None


def resident_bytes() -> int:
    """This process's own, without the files that it has mapped."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


def _empty(twin: Tensor) -> Tensor:
    """Zeros, or if it is small noise, so that a router spreads its tokens over the experts."""
    count = max(span(twin.shape, twin.stride()), 1)
    flags = mmap.MAP_PRIVATE | _NO_RESERVE
    values = torch.frombuffer(mmap.mmap(-1, count * twin.element_size(), flags), dtype=twin.dtype)
    if count <= _NOISY_ELEMENTS and twin.dim() == 2 and twin.shape[1] <= _MOST_EXPERTS:
        values.copy_(_noise()[:count])
    return values.new_empty(0).set_(values.untyped_storage(), 0, twin.shape, twin.stride())


@cache
def _noise() -> Tensor:
    return torch.randn(_NOISY_ELEMENTS, device="cpu", generator=torch._C.Generator().manual_seed(0))
