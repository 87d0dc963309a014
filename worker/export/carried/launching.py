"""Stands between the user's code and each kernel that it launches."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton

from flopsmith.worker.export.carried.arguments import tensors_of
from flopsmith.worker.export.carried.machines import INTERPRETING, machine_record

_launching = threading.local()


def traceable(kernel: Any) -> Any:
    """For the winner: `wrap_triton`, which by itself takes neither pins nor heuristics."""
    if not isinstance(kernel, triton.KernelInterface):
        return kernel
    if INTERPRETING or _skips() or not isinstance(kernel, triton.JITFunction):
        return _Launcher(kernel)
    return torch.library.wrap_triton(kernel)


def skippable(kernel: Any) -> Any:
    """For the original: the kernel as it is, except while only output shapes are wanted."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(kernel, triton.KernelInterface):
        return kernel
    return _Launcher(kernel) if INTERPRETING or _skips() else kernel


@contextmanager
def launches_skipped() -> Iterator[None]:
    before, _launching.skips = _skips(), True
    try:
        yield
    finally:
        _launching.skips = before


def config_key(tuner: Any, named: dict[str, Any]) -> str:
    """The values on which an autotuner's choice depends."""
    values = {name: named[name] for name in tuner.keys if name in named}
    return ", ".join(
        f"{k}={int(v) if isinstance(v, torch.SymInt) else v}" for k, v in values.items()
    )


def config_settings(config: Any) -> dict[str, Any]:
    settings = config.all_kwargs().items()
    return {name: each if isinstance(each, (int, float)) else str(each) for name, each in settings}


def _skips() -> bool:
    return getattr(_launching, "skips", False)


class _Launcher:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _skips():
            return None
        kernel = self._kernel
        while isinstance(kernel, (triton.runtime.Heuristics, triton.runtime.Autotuner)):
            named = dict(zip(kernel.arg_names, args, strict=False))
            if isinstance(kernel, triton.runtime.Heuristics):
                for name, rule in kernel.values.items():
                    kwargs[name] = rule(named | kwargs)
            elif config := _pinned_config(kernel, named, kwargs):
                kwargs |= config.all_kwargs()
                if kwargs.get("num_ctas") == 1:  # The default, which wrap_triton refuses.
                    del kwargs["num_ctas"]
                if config.pre_hook:
                    config.pre_hook(named | kwargs)
            else:
                break
            kernel = kernel.fn
        return (kernel if INTERPRETING else torch.library.wrap_triton(kernel))[grid](
            *args, **kwargs
        )


def _pinned_config(tuner: Any, named: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """None leaves the choice to the autotuner."""
    given = named | kwargs
    record = machine_record(tensors_of(given)[0].device) or {"configs": {}}
    pinned = record["configs"].get(tuner.base_fn.__name__, {}).get(config_key(tuner, given))
    if len(tuner.configs) == 1:
        return tuner.configs[0]
    if pinned is None and not INTERPRETING:
        return None
    tuner.nargs = named
    configs = tuner.prune_configs(kwargs)
    return next((each for each in configs if config_settings(each) == pinned), configs[0])
