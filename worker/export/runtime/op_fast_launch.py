"""Launches a kernel that Triton has already compiled, without the host work that never changes."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import triton

_launchers: dict[int, "FastLauncher"] = {}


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
        self._binaries: dict[Hashable, tuple[Any, Any, Any]] = {}

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel, hooks = self._kernel, self._hooks
        # A profiler may set a plain function in the place of the list of hooks.
        if kernel.pre_run_hooks or getattr(hooks.launch_enter_hook, "calls", True):
            return kernel[grid](*args, **kwargs)
        device = torch._C._cuda_getDevice()
        named, specialisation, options = kernel.device_caches[device][-1](*args, **kwargs)
        key = (device, *specialisation, *options.items())
        try:
            binary, function, run = self._binaries[key]
        except TypeError:  # An option such as `extern_libs` is a dict.
            return kernel[grid](*args, **kwargs)
        except KeyError:
            run = None
        if run is None:
            if (binary := kernel[grid](*args, **kwargs)) is not None:
                self._binaries[key] = binary, binary.function, binary.run
            return binary
        sizes: tuple[int, ...] = (*(grid(named) if callable(grid) else grid), 1, 1)
        x, y, z = sizes[:3]
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(x, y, z, stream, function, binary.packed_metadata, None, None, None, *named.values())
        return binary
