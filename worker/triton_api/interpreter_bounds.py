"""Keeps interpreted kernels inside their tensors, where a crash would lose more than the call."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from flopsmith.worker.analysis.buffers import tensor_behind


def mask_stray_accesses() -> None:
    """For good. A GPU forgives most of them, as its allocations lie close together."""
    extents: list[tuple[int, int]] = []
    real_arguments = GridExecutor._init_args_hst

    def arguments(self: Any, *given: Any) -> Any:
        args, kwargs = real_arguments(self, *given)
        values = [*args, *kwargs.values()]
        values += [inner for each in values if isinstance(each, tuple) for inner in each]
        storages = [t.untyped_storage() for t in map(tensor_behind, values) if t is not None]
        extents[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
        return args, kwargs

    def confine(method: str, pointers_at: int, mask_at: int) -> None:
        real = getattr(InterpreterBuilder, method)

        def confined(self: Any, *args: Any) -> Any:
            addresses, mask = args[pointers_at].data, args[mask_at]
            inside = np.zeros(addresses.shape, bool)
            for start, end in extents:
                inside |= (addresses >= start) & (addresses < end)
            # A block pointer's mask is a bare array, whose `data` is its buffer.
            narrowed = TensorHandle(inside & np.asarray(mask.data, bool), tl.int1)
            return real(self, *args[:mask_at], narrowed, *args[mask_at + 1 :])

        setattr(InterpreterBuilder, method, confined)

    GridExecutor._init_args_hst = arguments
    confine("create_masked_load", 0, 1)
    confine("create_masked_store", 0, 2)
    confine("create_atomic_rmw", 1, 3)
