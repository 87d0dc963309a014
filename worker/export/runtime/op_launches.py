"""Stands between the user's code and each kernel that it launches, on the machine at hand."""

import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, Literal

import torch
import triton
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import _disable_current_modes

from flopsmith.worker.export.runtime.op_fast_launch import fast_launcher
from flopsmith.worker.tensors import map_tensors, tensors_in

INTERPRETER = "Triton's interpreter (no card)"
INTERPRETING = bool(triton.knobs.runtime.interpret)
VERIFIED: dict[str, Any] = {"machines": [], "calls": {}, "ranges": {}}
"""Each export puts its own record in the place of this one."""
_NOT_TRACEABLE = "No op stands for this call, and Triton's interpreter cannot be traced."
_launching = threading.local()


@cache
def this_machine(device: torch.device) -> dict[str, str]:
    has_card = device.type == "cuda" and not INTERPRETING
    name = torch.cuda.get_device_name(device) if has_card else device.type
    return {
        "device": INTERPRETER if INTERPRETING else name,
        "torch": torch.__version__.partition("+")[0],
        "triton": triton.__version__.partition("+")[0],
    }


def machine_record(device: torch.device) -> dict[str, Any] | None:
    here = this_machine(device).items()
    return next((record for record in VERIFIED["machines"] if here <= record.items()), None)


def trust_this_machine(device: str | torch.device = "cuda") -> None:
    """Uses the winner on this card and these versions too. Run the test file here first."""
    device = torch.device(device)
    if machine_record(device) is None:
        shapes = ("CHECK",) if INTERPRETING else ("CHECK", "BENCH")
        VERIFIED["machines"].append({**this_machine(device), "shapes": shapes, "configs": {}})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def verified_shapes(device: torch.device) -> tuple[str, ...]:
    record = machine_record(device)
    if record is None:
        _warn_once(device)
    return tuple(record["shapes"]) if record else ()


@cache
def _warn_once(device: torch.device) -> None:
    here = "{device}, torch {torch}, Triton {triton}".format(**this_machine(device))
    warnings.warn(
        f"{__name__} was not verified on {here}, so it runs the original. Export it again on this "
        "machine, or run its test file here and then call trust_this_machine().",
        stacklevel=1,
    )


def traceable(kernel: Any) -> Any:
    """Wraps a kernel of the winner. `wrap_triton` alone takes no pinned config or heuristic."""
    if type(kernel) is triton.JITFunction and getattr(_launching, "mode", None) == "direct":
        return fast_launcher(kernel)
    return _Launcher(kernel) if isinstance(kernel, triton.KernelInterface) else kernel


def skippable(kernel: Any) -> Any:
    """Wraps a kernel of the original, so that it is skipped while only shapes are wanted."""
    if INTERPRETING and isinstance(kernel, triton.KernelInterface):
        if torch.compiler.is_dynamo_compiling():  # It would follow the launch, and fail.
            torch._dynamo.graph_break(msg=_NOT_TRACEABLE)
        return _UntracedLauncher(kernel)
    if torch.compiler.is_dynamo_compiling() or not isinstance(kernel, triton.KernelInterface):
        return kernel
    return _Launcher(kernel) if _launch_mode() == "skipped" else kernel


@contextmanager
def launches(mode: Literal["skipped", "direct"]) -> Iterator[None]:
    """Turns `wrap_triton` off. Outside a `triton_op` it is slow, and keeps its arguments alive."""
    before, _launching.mode = _launch_mode(), mode
    try:
        yield
    finally:
        _launching.mode = before


def with_direct_launches(run: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """As under `launches("direct")`, whose generator would cost a microsecond."""
    before, _launching.mode = getattr(_launching, "mode", "wrapped"), "direct"
    try:
        return run(**arguments)
    finally:
        _launching.mode = before


def _launch_mode() -> str:
    return getattr(_launching, "mode", "wrapped")


class _Launcher:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _launch_mode() == "skipped":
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
        # In eager mode the winner's backward pass comes later, and on another thread.
        in_backward = torch._C._current_graph_task_id() >= 0 and not torch.compiler.is_compiling()
        is_direct = INTERPRETING or in_backward or _launch_mode() == "direct"
        if is_direct and type(kernel) is triton.JITFunction:
            return fast_launcher(kernel)[grid](*args, **kwargs)
        wrapped = kernel if is_direct else torch.library.wrap_triton(kernel)
        if wrapped is not kernel and any(map(_hides_a_tensor, (*args, *kwargs.values()))):
            # The compiler would take it for a constant, and silently drop or misorder the launch.
            raise TypeError("a kernel gets a tensor inside a descriptor, a tuple or a wrapper")
        return wrapped[grid](*args, **kwargs)


class _UntracedLauncher(_Launcher):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super()._launch(grid, *args, **kwargs)


def _hides_a_tensor(argument: Any) -> bool:
    if isinstance(argument, (tuple, list)):
        return any(isinstance(item, torch.Tensor) or _hides_a_tensor(item) for item in argument)
    return isinstance(getattr(argument, "base", None), torch.Tensor)


def _pinned_config(tuner: Any, named: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """The config that the autotuner chose during the export. None leaves the choice to it."""
    given = named | kwargs
    record = machine_record(tensors_in(list(given.values()))[0].device) or {"configs": {}}
    by_key, key = record["configs"].get(tuner.base_fn.__name__, {}), config_key(tuner, given)
    if by_key and key not in by_key and VERIFIED["ranges"]:
        key = _nearest_key(key, tuple(by_key))
    pinned = by_key.get(key)
    if len(tuner.configs) == 1:
        return tuner.configs[0]
    if pinned is None and not INTERPRETING:
        return None
    tuner.nargs = named
    configs = tuner.prune_configs(kwargs)
    tuner.nargs = None  # It would keep the call's tensors alive.
    return next((config for config in configs if config_settings(config) == pinned), configs[0])


@cache
def _nearest_key(key: str, known: tuple[str, ...]) -> str:
    """On a log scale, for a size inside a range, at which nothing may be tuned at run time."""

    def distance(other: str) -> float:
        pairs = zip(*(re.findall(r"=(\d+)", text) for text in (key, other)), strict=False)
        return sum(abs(math.log1p(int(own)) - math.log1p(int(theirs))) for own, theirs in pairs)

    return min(known, key=distance)


def config_key(tuner: Any, named: dict[str, Any]) -> str:
    """The values on which an autotuner's choice depends."""
    return ", ".join(f"{key}={_fixed(named[key])}" for key in tuner.keys if key in named)


def config_settings(config: Any) -> dict[str, Any]:
    settings = config.all_kwargs().items()
    return {key: value if isinstance(value, int | float) else str(value) for key, value in settings}


def output_shapes(run: Callable[..., Any], *inputs: Any) -> Any:
    """Runs host code on fake tensors with no launches, to tell the compiler what it returns."""
    shape_env = getattr(getattr(tensors_in(inputs)[0], "fake_mode", None), "shape_env", None)
    # Each `.item()` adds a symbol, and the compiler refuses any that no output's shape has.
    symbols = getattr(shape_env, "pending_fresh_unbacked_symbols", [])
    earlier = len(symbols)
    with launches("skipped"):
        outputs = _on_fake_or_real_tensors(run, inputs)
    if len(symbols) > earlier:
        needed = free_symbols(tensors_in(outputs))
        symbols[earlier:] = [symbol for symbol in symbols[earlier:] if symbol in needed]
    return outputs


def _on_fake_or_real_tensors(run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    with suppress(Exception):
        return run(*inputs)
    # Host code that asks for a pointer, a value or a plain int needs real tensors.
    device, fixed = tensors_in(inputs)[0].device, with_fixed_sizes(inputs)

    def empty_like(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(*_sizes_of(tensor), dtype=tensor.dtype, device=device)

    with _disable_current_modes():
        real = map_tensors(empty_like, fixed)
        for tensor in tensors_in(real):
            tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        outputs = run(*real)
    return map_tensors(empty_like, outputs)


def with_fixed_sizes(inputs: tuple[Any, ...]) -> list[Any]:
    """Pins symbolic sizes, by asking for them as ints, so that host code sees plain numbers."""
    for tensor in tensors_in(inputs):
        _sizes_of(tensor)
    return [_fixed(value) for value in inputs]


def _sizes_of(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    return [int(size) for size in tensor.shape], [int(stride) for stride in tensor.stride()]


def _fixed(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt) else value
