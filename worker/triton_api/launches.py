"""Hooks into Triton at the point where a kernel really starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor

Around = Callable[[Callable[[], Any]], Any]
"""Given the action, runs it or not, and returns its result."""


@contextmanager
def intercepted(on_gpu: bool, launch: Around, autotuning: Around) -> Iterator[None]:
    """Routes launches, from any thread, and the autotuner's benchmarks through the callbacks."""
    launcher = triton.runtime.driver.active.launcher_cls if on_gpu else GridExecutor
    with _wrapped(launcher, "__call__", launch), _wrapped(Autotuner, "_bench", autotuning):
        yield


@contextmanager
def given_grids(launcher: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """`kernel[grid]` becomes `launcher(real, kernel, grid)`, where `real` is what it was."""
    real = triton.KernelInterface.__getitem__
    with patch.object(triton.KernelInterface, "__getitem__", lambda *each: launcher(real, *each)):
        yield


def record_kernel_names() -> set[str]:
    """A set that gains the device name of every Triton kernel loaded from now on."""
    names: set[str] = set()

    def record(module: Any, function: Any, name: str, *_: Any) -> None:
        names.add(name)

    triton.knobs.runtime.kernel_load_start_hook.add(record)
    return names


@contextmanager
def _wrapped(owner: type, method: str, around: Around) -> Iterator[None]:
    original = getattr(owner, method)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(lambda: original(*args, **kwargs))

    setattr(owner, method, replacement)
    try:
        yield
    finally:
        setattr(owner, method, original)
