"""Hooks into Triton where a kernel starts, and where an autotuner chooses its config."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources, PTXASError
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
    with patch.object(triton.KernelInterface, "__getitem__", lambda *args: launcher(real, *args)):
        yield


def caller_of_launch() -> FrameType | None:
    """The outermost frame that is in a call of `kernel[grid]`, if any is."""
    frame, caller = inspect.currentframe(), None
    while frame:
        if frame.f_code.co_qualname.startswith("KernelInterface.__getitem__."):
            caller = frame.f_back
        frame = frame.f_back
    return caller


def record_kernel_names() -> set[str]:
    """A set that gains the device name of every Triton kernel loaded from now on."""
    names: set[str] = set()

    def record(module: Any, function: Any, name: str, *_: Any) -> None:
        names.add(name)

    triton.knobs.runtime.kernel_load_start_hook.add(record)
    return names


def record_interpreted_names() -> set[str]:
    """A set that gains the name of every kernel that is interpreted from now on."""
    names, real = set[str](), GridExecutor.__init__

    def record(executor: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        names.add(function.__name__)
        real(executor, function, *args, **kwargs)

    GridExecutor.__init__ = record
    return names


def _wrapped(owner: type, method: str, around: Around) -> AbstractContextManager[Any]:
    real = getattr(owner, method)
    return patch.object(
        owner, method, lambda *args, **kwargs: around(lambda: real(*args, **kwargs))
    )


def tensor_behind(argument: Any) -> torch.Tensor | None:
    """The tensor of a pointer argument, which may be a descriptor or `triton.reinterpret`'s."""
    if isinstance(argument, torch.Tensor):
        return argument
    return tensor_behind(argument.base) if hasattr(argument, "base") else None


def offered_configs(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The configs that the autotuner would choose from in this launch."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def first_that_fits(tuner: Any, configs: list[Any], launch: Callable[[Any], Any]) -> Any:
    """Launches with the first config that compiles and fits, so that nothing is timed."""
    for position, config in enumerate(configs, start=1):
        try:
            with patch.object(tuner, "configs", [config]):
                return launch(config)
        # The autotuner too passes over these.
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            if position == len(configs):
                raise
    return None


@contextmanager
def taking_config(number: int) -> Iterator[list[int]]:
    """Autotuners take a config: 0 is the first, 1 the least like it. Yields how many each had."""
    real_run, counts = Autotuner.run, list[int]()

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        first, *others = offered_configs(self, args, kwargs)
        configs = [first, *sorted(others, key=lambda other: -abs(_size(other) - _size(first)))]
        counts.append(len(configs))
        at = number % len(configs)
        in_turn = configs[at:] + configs[:at]
        return first_that_fits(self, in_turn, lambda _: real_run(self, *args, **kwargs))

    with patch.object(Autotuner, "run", run):
        yield counts


def watch_choices(
    values: Iterable[Any], chose: Callable[[str, Any, dict[str, Any], Any], None]
) -> None:
    """After each launch of an autotuner among `values`: `chose(name, tuner, arguments, config)`."""

    def watch(tuner: Any) -> None:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = type(tuner).run(tuner, *args, **kwargs)
            arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
            chose(tuner.base_fn.__name__, tuner, arguments, tuner.best_config)
            return result

        tuner.run = run

    for kernel in values:
        while isinstance(kernel, Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            watch(kernel)


def _size(config: Any) -> float:
    values = config.kwargs.values()
    return sum(math.log2(value) for value in values if type(value) is int and value > 0)
