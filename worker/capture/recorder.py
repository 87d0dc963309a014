"""Stands between an example and the user's code, and hands each call to the log."""

import functools
import inspect
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd.function import FunctionCtx
from triton import KernelInterface

from flopsmith.protocol.errors import UsageError
from flopsmith.worker.arena import outline
from flopsmith.worker.capture.call_log import CallLog, Observed
from flopsmith.worker.capture.live_objects import BUILT, Built, LiveObjects, noting_reads
from flopsmith.worker.capture.specs import LiveCall
from flopsmith.worker.modules import summary
from flopsmith.worker.no_gpu import defaults_to_gpu
from flopsmith.worker.referee.steadiness import random_state
from flopsmith.worker.runtime.call_objects import leaves_in
from flopsmith.worker.runtime.calls import weights_of
from flopsmith.worker.tensors import copy_of, tensors_in
from flopsmith.worker.triton_api.hooks import given_grids, intercepted
from flopsmith.worker.triton_api.interpreter import mask_stray_accesses

_INTERPRETED_LAUNCH_SECONDS = 2.0


class Enough(KeyboardInterrupt):
    """Ends the example. It is the one kind of exception that pytest lets through."""


class _CutShort(BaseException):
    """Ends a launch that the interpreter would take too long over."""


class _Intercepted(NamedTuple):
    """A call that the example is about to make."""

    name: str
    function: Callable[..., Any]
    parameters: list[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def named(self) -> LiveCall:
        args = dict(zip(_names_of(self.args, self.parameters), self.args, strict=True))
        return {"args": args, "kwargs": self.kwargs}


class Recorder:
    """Wraps the user's functions, modules and kernels, and logs their outermost calls."""

    def __init__(self, on_gpu: bool, seconds: float, has_callers: bool, example: Path) -> None:
        self._has_callers = has_callers
        self.places: dict[str, str] | None = None
        """What skeletons call the user's modules. With None, no call with objects is recorded."""
        self.log = CallLog(example)
        self.errors: list[BaseException] = []
        self.raised: list[BaseException] = []
        """By the user's code. The example may have expected them, or hidden them."""
        self.ran_out_of_time = False
        self.cut_short = False
        self._on_gpu, self._deadline = on_gpu, time.monotonic() + seconds
        self._launches = 0
        self._grids_with_programs: set[bool] = set()
        self._inside = False
        self._kernels: dict[int, str] = {}
        """By id, those whose launches count as calls when no recorded call makes them."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        signal.signal(signal.SIGALRM, _cut_short)
        if not self._on_gpu:
            mask_stray_accesses()
        with (
            intercepted(self._on_gpu, self._launch, lambda benchmark: benchmark()),
            given_grids(self._launcher),
        ):
            yield

    def wrappers(self, module: ModuleType, function: str | None) -> dict[str, Any]:
        """For `function`, or else for all that the module defines. Classes are changed in place."""
        chosen = {k: v for k, v in vars(module).items() if _is_own(k, v, module)}
        if function:
            name = function.partition(".")[0]
            if not (name in chosen or callable(getattr(module, name, None))):
                public = [own for own in chosen if not own.startswith("_")] or chosen
                raise UsageError(f"it defines no function `{name}`, only {', '.join(public)}")
            chosen = {name: getattr(module, name)}
        return {name: self._wrapper(name, target) for name, target in chosen.items()}

    def _wrapper(self, name: str, target: Any) -> Any:
        if isinstance(target, KernelInterface):
            self._kernels[id(target)] = name
            return target
        if not isinstance(target, type):
            return self._wrapped(name, target)
        if issubclass(target, torch.autograd.Function):
            target.apply = staticmethod(self._wrapped(f"{name}.apply", target.apply))  # type: ignore[method-assign]
            # Tests also call it directly, with None for its context.
            target.forward = staticmethod(self._wrapped(f"{name}.forward", target.forward))  # type: ignore[method-assign]
        elif issubclass(target, nn.Module):
            self._listen_to_module(name, target)
        return target

    def _launcher(self, real: Callable[..., Any], kernel: Any, grid: Any) -> Any:
        is_in_backward = torch._C._current_graph_task_id() >= 0
        if self._inside or is_in_backward or id(kernel) not in self._kernels:
            return real(kernel, self._noted(grid))
        name, parameters = self._kernels[id(kernel)], list(kernel.arg_names)

        def launch(*args: Any, **kwargs: Any) -> Any:
            fixed = grid
            if callable(grid):
                with suppress(KeyError):  # It asks for what an autotuner will choose.
                    fixed = grid(dict(zip(parameters, args, strict=False)) | kwargs)
            made = _Intercepted(name, real(kernel, grid), parameters, args, kwargs)
            return self._record(made, {"grid": fixed})

        return launch

    def _noted(self, grid: Any) -> Any:
        """The grid, after noting whether it is empty."""
        if callable(grid):
            return lambda meta: self._noted(grid(meta))
        self._grids_with_programs.add(all(grid))
        return grid

    def _wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], FunctionCtx):  # From an `apply` that was not named.
                return function(*args, **kwargs)
            return self._record(_Intercepted(name, function, _parameters(function), args, kwargs))

        return wrapper

    def _listen_to_module(self, name: str, kind: Any) -> None:
        real_init, real_forward = kind.__init__, kind.forward

        def init(model: nn.Module, *args: Any, **kwargs: Any) -> None:
            with noting_reads([args, kwargs]) as reads:
                real_init(model, *args, **kwargs)
            kwargs = self._with_float_defaults(real_init, (model, *args), kwargs)
            vars(model)["_built_with"] = {"args": list(args), "kwargs": kwargs}
            names = _names_of(args, _parameters(functools.partial(real_init, model)))
            vars(model)[BUILT] = Built.of(model, names, reads)

        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(real_forward, model)
            made = _Intercepted(name, bound, _parameters(bound), args, kwargs)
            if type(model) is not kind:
                return self._skip(made, f"it is made on the subclass `{type(model).__name__}`")
            more = {"init": vars(model)["_built_with"], "weights": weights_of(model)}
            if model.training and "training" in real_forward.__code__.co_names:
                more["training"] = True
            return self._record(made, more, model)

        kind.__init__, kind.forward = init, forward

    def _record(
        self, made: _Intercepted, options: LiveCall | None = None, model: nn.Module | None = None
    ) -> Any:
        """Makes the call and logs it."""
        given = [made.args, made.kwargs]
        # One without tensors makes its own data, so the calls that it makes are recorded instead.
        if self._inside or not tensors_in(leaves_in({"": given}) if self.places else given):
            return self._skip(made, "it takes no tensor")
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return self._skip(made, "no tensor can be read during the capture of a CUDA graph")
        if self.log.calls and time.monotonic() > self._deadline:
            self.ran_out_of_time = True
            raise Enough
        site, name = self.log.next_site(), made.name
        kwargs = self._with_float_defaults(made.function, made.args, made.kwargs)
        call = made.named() | {"kwargs": kwargs} | (options or {})
        call |= {"default_device": True} if defaults_to_gpu() else {}
        try:
            objects = LiveObjects(call, model) if self.places and "grid" not in call else None
            call = _plain(objects.without_objects() if objects else call)
            if callable(call.get("grid")):
                raise TypeError("its grid is a function; name the function that launches it")
            outline(call)
        except TypeError as error:
            self.log.cannot_describe(site, name, call, error)
            return made.make()
        with torch.no_grad():
            tensors = {id(t): t for t in tensors_in([call, objects and objects.tensors])}
            before = {key: copy_of(tensor) for key, tensor in tensors.items()}
        try:
            watched = (objects.live, objects.added.values()) if objects else (None, ())
            with noting_reads(*watched) as reads:
                observed = self._observe(made)
        except Exception as error:
            self.raised.append(error)
            self.log.skip(site, name, call, f"it raised {summary(error)[:200].rstrip('.')}")
            raise
        try:
            with torch.no_grad(), torch._C.DisableTorchFunction():
                seen = observed
                if objects and self.places:
                    call, result = objects.described(seen.result, reads, self.places)
                    call, seen = _plain(call), seen._replace(result=result)
                elif model is not None:
                    seen = seen._replace(caveats=[*seen.caveats, *_changed_since_built(model)])
                self.log.add(site, name, call, before, seen)
        except TypeError as error:
            self.log.cannot_describe(site, name, call, error)
        return observed.result

    def _observe(self, made: _Intercepted) -> Observed:
        self._grids_with_programs.clear()
        launches, randomness, began = self._launches, random_state(), time.monotonic()
        with patch.object(self, "_inside", True):
            result = made.make()
        caveats = ["autocast is on in the example, and off in the check"]
        return Observed(
            result,
            seconds=time.monotonic() - began,
            launches=self._launches > launches,
            is_idle=self._grids_with_programs == {False},
            is_random=randomness != random_state(),
            caveats=caveats * torch.is_autocast_enabled("cuda"),
        )

    def _skip(self, made: _Intercepted, reason: str) -> Any:
        """Makes the call. It is listed if it launches kernels that no other call accounts for."""
        launches, calls = self._launches, self.log.count
        result = made.make()
        if not self._inside and self._launches > launches and self.log.count == calls:
            self.log.skip(self.log.next_site(), made.name, made.named(), reason)
        return result

    def _with_float_defaults(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Spells out defaults that are floats: a check changes them, so none can be built in."""
        if not self._has_callers:
            return kwargs
        try:
            signature = inspect.signature(function, follow_wrapped=False)
            given = signature.bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            return kwargs
        return kwargs | {
            name: parameter.default
            for name, parameter in signature.parameters.items()
            if _is_floats(parameter.default) and name not in given
            if parameter.kind != parameter.POSITIONAL_ONLY
        }

    def _launch(self, start: Callable[[], Any]) -> Any:
        self._launches += 1
        if self._on_gpu:
            return start()
        began = time.monotonic()
        try:
            signal.setitimer(signal.ITIMER_REAL, _INTERPRETED_LAUNCH_SECONDS, 0.1)
            try:
                return start()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except (_CutShort, Exception):  # NumPy turns some interruptions into errors of its own.
            if time.monotonic() - began < _INTERPRETED_LAUNCH_SECONDS:
                raise
            self.cut_short = True
            return None


def _changed_since_built(model: nn.Module) -> Iterator[str]:
    then, now = vars(model)[BUILT].attributes, Built.of(model, [], set()).attributes
    for name in (name for name in then if now.get(name) != then[name]):
        key = name.removeprefix("self.")
        yield f"the module's `{key}` was changed after it was built, and is not in the check"


def _names_of(args: tuple[Any, ...], parameters: list[str]) -> list[str]:
    return [*parameters, *(f"argument_{at}" for at in range(len(parameters), len(args)))][
        : len(args)
    ]


def _cut_short(*_: object) -> None:
    raise _CutShort


def _is_own(name: str, value: Any, module: ModuleType) -> bool:
    if isinstance(value, KernelInterface):
        return True
    # Kernels call `triton.constexpr_function`s, and the compiler must find the real ones.
    if name.startswith("test") or not callable(value) or "triton" in type(value).__module__:
        return False
    owner = getattr(value, "__self__", None) or getattr(value, "_init_fn", value)
    return getattr(owner, "__module__", None) == module.__name__


def _parameters(function: Any) -> list[str]:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return [name for name in _parameters(owner.forward) if name != "ctx"]
    try:
        found = inspect.signature(getattr(function, "_init_fn", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [parameter.name for parameter in found if parameter.kind < parameter.VAR_POSITIONAL]


def _is_floats(value: Any) -> bool:
    items = value if type(value) is tuple else [value]
    return bool(items) and all(type(item) is float for item in items)


def _plain(value: Any) -> Any:
    """With built-in types in place of devices, enums, NumPy's scalars and subclasses."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, Enum) and isinstance(value, int | str):
        return value.value
    is_numpy_scalar = type(value).__module__ == "numpy" and not getattr(value, "ndim", 1)
    return value.item() if is_numpy_scalar else value
