"""Launches a kernel that Triton has already compiled, without the host work that never changes."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import triton

_launchers: dict[int, "FastLauncher"] = {}
_Launch = tuple[Any, Callable[..., Any], tuple[Any, ...]]
"""A binary, what launches it, and the arguments between the stream and the kernel's own."""


def fast_launcher(kernel: Any) -> Any:
    """The kernel's `FastLauncher`, or the kernel itself where no CUDA or ROCm device is in use."""
    # By `id`, because a kernel's own hash takes a lock.
    if (launcher := _launchers.get(id(kernel))) is None:
        if not torch.cuda.is_initialized():
            return kernel
        launcher = _launchers[id(kernel)] = FastLauncher(kernel)
    return launcher


class FastLauncher:
    """Stands for a `JITFunction`, whose own binder says which binary a launch needs.

    So alignment, integers that are 1 or need 64 bits, dtypes and constants count as in Triton.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._hooks = triton.knobs.runtime
        self._known: dict[Hashable, _Launch] = {}
        self._last: tuple[Any, ...] = (None, None)
        """The latest launch, after what it needed. Comparing that is cheaper than hashing it."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel, hooks = self._kernel, self._hooks
        # A profiler may set a plain function in the place of a list of hooks.
        if (
            kernel.pre_run_hooks
            or getattr(hooks.launch_enter_hook, "calls", True)
            or getattr(hooks.launch_exit_hook, "calls", True)
        ):
            return kernel[grid](*args, **kwargs)
        device = torch._C._cuda_getDevice()
        named, specialisation, options = kernel.device_caches[device][-1](*args, **kwargs)
        needs, (last_needs, launch) = (device, specialisation, options), self._last
        if needs != last_needs:
            key = (device, *specialisation, *options.items())
            try:
                launch = self._known.get(key)
            except TypeError:  # An option such as `extern_libs` is a dict.
                return kernel[grid](*args, **kwargs)
            if launch is None:
                if (binary := kernel[grid](*args, **kwargs)) is not None:
                    self._known[key] = _launch_of(binary)
                return binary
            self._last = needs, launch
        binary, run, fixed = launch
        sizes = grid(named) if callable(grid) else grid
        axes = len(sizes)
        x, y, z = sizes[0], sizes[1] if axes > 1 else 1, sizes[2] if axes > 2 else 1
        run(x, y, z, torch._C._cuda_getCurrentRawStream(device), *fixed, *named.values())
        return binary


def _launch_of(binary: Any) -> _Launch:
    """With no launch metadata and no hooks."""
    run, described = binary.run, (binary.packed_metadata, None, None, None)
    # Around its C function, this launcher only allocates scratch memory. Others' arguments differ.
    is_known = type(run).__name__ == "CudaLauncher" and triton.__version__.startswith("3.6.")
    if is_known and not (run.global_scratch_size or run.profile_scratch_size):
        flags = run.launch_cooperative_grid, run.launch_pdl
        return binary, run.launch, (binary.function, *flags, None, None, *described)
    return binary, run, (binary.function, *described)


def on_host(function: Any) -> Any:
    """Triton's `cdiv` or `next_power_of_2`, without the wrapper that serves its compiler.

    That costs a fifth of a launch in each call. Other objects pass through.
    """
    if function is triton.cdiv:
        return _cdiv
    return _next_power_of_2 if function is triton.next_power_of_2 else function


def _cdiv(x: Any, y: Any) -> Any:
    return (x + y - 1) // y if type(x) is type(y) is int else triton.cdiv(x, y)


def _next_power_of_2(n: Any) -> Any:
    return triton.next_power_of_2.fn(n) if type(n) is int else triton.next_power_of_2(n)
