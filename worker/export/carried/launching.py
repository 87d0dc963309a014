"""Stands between the user's code and each kernel that it launches."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import triton

from flopsmith.worker.export.carried.arguments import tensors_of
from flopsmith.worker.export.carried.machines import INTERPRETING, machine_record

_launching = threading.local()
_NOT_TRACEABLE = "No op stands for this call, and Triton's interpreter cannot be traced."


def traceable(kernel: Any) -> Any:
    """For the winner: `wrap_triton`, which by itself takes neither pins nor heuristics."""
    return _Launcher(kernel) if isinstance(kernel, triton.KernelInterface) else kernel


def skippable(kernel: Any) -> Any:
    """For the original: the kernel as it is, except while only output shapes are wanted."""
    if INTERPRETING and isinstance(kernel, triton.KernelInterface):
        return _interpreted(kernel)
    if torch.compiler.is_dynamo_compiling() or not isinstance(kernel, triton.KernelInterface):
        return kernel
    return _Launcher(kernel) if _manner() == "skipped" else kernel


@contextmanager
def launches(manner: Literal["skipped", "direct"]) -> Iterator[None]:
    """Outside a `triton_op`, `wrap_triton` is slow and keeps its arguments alive for good."""
    before, _launching.manner = _manner(), manner
    try:
        yield
    finally:
        _launching.manner = before


def config_key(tuner: Any, named: dict[str, Any]) -> str:
    """The values on which an autotuner's choice depends."""
    values = {name: named[name] for name in tuner.keys if name in named}
    return ", ".join(
        f"{k}={int(v) if isinstance(v, torch.SymInt) else v}" for k, v in values.items()
    )


def config_settings(config: Any) -> dict[str, Any]:
    settings = config.all_kwargs().items()
    return {name: each if isinstance(each, (int, float)) else str(each) for name, each in settings}


def _manner() -> str:
    return getattr(_launching, "manner", "wrapped")


class _Launcher:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _manner() == "skipped":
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
        is_direct = INTERPRETING or _manner() == "direct"
        wrapped = kernel if is_direct else torch.library.wrap_triton(kernel)
        if wrapped is not kernel and any(map(_hides_a_tensor, (*args, *kwargs.values()))):
            # The compiler would take it for a constant, and silently drop or misorder the launch.
            raise TypeError("a kernel gets a tensor inside a descriptor, a tuple or a wrapper")
        return wrapped[grid](*args, **kwargs)


def _interpreted(kernel: Any) -> _Launcher:
    """The compiler would follow a launch into the interpreter, and fail there."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=_NOT_TRACEABLE)
    return _UntracedLauncher(kernel)


class _UntracedLauncher(_Launcher):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super()._launch(grid, *args, **kwargs)


def _hides_a_tensor(argument: Any) -> bool:
    if isinstance(argument, (tuple, list)):
        return any(isinstance(each, torch.Tensor) or _hides_a_tensor(each) for each in argument)
    return isinstance(getattr(argument, "base", None), torch.Tensor)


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
    tuner.nargs = None  # It would keep the call's tensors alive.
    return next((each for each in configs if config_settings(each) == pinned), configs[0])
