"""Runs a kernel's `prepare`, and holds it to its rules: only weights go in, and no digit goes."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.launches import Prepared
from flopsmith.worker.analysis.dry_run import candidate_line
from flopsmith.worker.operators import name_of, role_of
from flopsmith.worker.runner.watch import unwrapped
from flopsmith.worker.runtime.calls import Caller, options_of
from flopsmith.worker.tensors import (
    Arguments,
    dtype_name,
    map_tensors,
    raw_bytes,
    rolled,
    same_bytes,
    tensors_in,
)
from flopsmith.worker.triton_api.hooks import given_grids

_ROUNDING = ("round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "fake_quantize")
_RULE = "`prepare` may move, join, pad and widen weights, and combine them in their own dtype."


class Preparing:
    """A kernel that has `prepare`. Its `run` takes what that made as one last argument."""

    def __init__(
        self, run: Callable[..., Any], prepare: Callable[..., Any], weights: Mapping[str, int]
    ) -> None:
        """`weights` has the place of each among the arguments."""
        self._run, self._prepare = run, prepare
        parameters = inspect.signature(prepare).parameters
        named = [p.name for p in parameters.values() if p.kind in _BY_NAME and p.name in weights]
        if not named or len(named) < len(parameters):
            odd = next((f"`{p}`" for p in parameters.values() if p.name not in named), "nothing")
            raise Refused(
                "unsound_prepare",
                f"`prepare` takes {odd}. Its parameters must be some of the task's WEIGHTS, by "
                f"name: {', '.join(weights)}",
            )
        self._places = {name: weights[name] for name in named}

    def __call__(self, *arguments: Any) -> Any:
        inputs = arguments[:-1]
        return self._run(*(inputs[:-1] if options_of(inputs) else inputs), prepared=arguments[-1])

    def weights_in(self, arguments: Arguments) -> dict[str, Any]:
        return {name: arguments[place] for name, place in self._places.items()}

    def sizes(self, arguments: Arguments, made: Any) -> Prepared:
        groups = map(tensors_in, (self.weights_in(arguments), made))
        return Prepared(*(sum(raw_bytes(t).numel() for t in tensors) for tensors in groups))

    def prepare(self, arguments: Arguments) -> Any:
        made = self._watched(weights := self.weights_in(arguments))
        floats = {t.dtype for t in tensors_in(weights) if t.is_floating_point() and not t.is_meta}
        narrow = [
            (at, tensor)
            for at, tensor in enumerate(tensors_in(made))
            if floats and not any(_holds(tensor.dtype, dtype) for dtype in floats)
        ]
        # The watch sees no other thread and no library. A table of indices would stay the same.
        others = tensors_in(self._watched(map_tensors(_changed, weights))) if narrow else []
        for at, tensor in narrow:
            if len(others) <= at or not same_bytes(tensor, others[at]):
                _refuse(f"returns {dtype_name(tensor.dtype)} that comes from a weight. {_RULE}")
        return made

    def _watched(self, weights: dict[str, Any]) -> Any:
        with given_grids(_refuse_launch), _Lossless(tensors_in(weights)) as watch:
            made = unwrapped(lambda: self._prepare(**weights))()
        is_dict = type(made) is dict and all(type(key) is str for key in made)
        parts = [*made.values()] if is_dict else made if type(made) in (tuple, list) else [made]
        for part in parts:
            if type(part) is not Tensor or part.layout != torch.strided or part.is_neg():
                _refuse(f"returned a {type(part).__name__}, and not a tuple or a dict of tensors")
            watch.require_known(part)
        return made


_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def with_its_prepare(
    module: ModuleType, call: Callable[..., Any], weights: Mapping[str, int] | None
) -> Callable[..., Any]:
    """`call` calls the module's `run`. If that takes no `prepared`, `prepare` is only a helper."""
    run, prepare = getattr(module, "run", None), getattr(module, "prepare", None)
    wanted = inspect.signature(run).parameters.get("prepared") if inspect.isfunction(run) else None
    if not (wanted and callable(prepare)):
        return call
    if weights:
        return Preparing(module.run, prepare, weights)
    is_required = wanted.kind is wanted.KEYWORD_ONLY and wanted.default is wanted.empty
    if weights is None and (isinstance(call, Caller) or not is_required):
        return call
    raise Refused(
        "unsound_prepare",
        "`run` asks for `prepared`, but this task has nothing to prepare. That needs forward "
        'mode, WEIGHTS in task.py, and another input that is not "fixed"',
    )


def prepared_for(
    function: Callable[..., Any], arguments: Arguments, mutated: Iterable[int] = ()
) -> Arguments:
    """What a call of `function` needs after its inputs, of which it changes the `mutated`."""
    if not isinstance(function, Preparing):
        return ()
    changed = {id(tensors_in(arguments)[at]) for at in mutated}
    for name, weight in function.weights_in(arguments).items():
        if not changed.isdisjoint(map(id, tensors_in(weight))):
            _refuse(f"takes `{name}`, which every call changes")
    return (function.prepare(arguments),)


def _changed(weight: Tensor) -> Tensor:
    return rolled(weight, 1) if weight.is_floating_point() else weight


def _refuse_launch(*_: Any) -> NoReturn:
    _refuse("launches a kernel, and must be plain PyTorch")


class _Lossless(TorchDispatchMode):
    """Follows the weights' floats from storage to storage."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights = {weight.untyped_storage() for weight in weights}
        self._device = weights[0].untyped_storage().device
        self._sources: dict[int, frozenset[torch.dtype]] = {}
        """For each storage that it may use, the dtypes of the float weights that went into it."""
        for weight in weights:
            self._mark(weight, frozenset([weight.dtype] * weight.is_floating_point()))

    def __enter__(self) -> "_Lossless":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name, role = kwargs or {}, name_of(func), role_of(func)
        operands = [] if name == "lift_fresh" else tensors_in([args, kwargs])
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        written = tensors_in([given.get(a.name) for a in func._schema.arguments if a.is_write])
        if any(tensor.untyped_storage() in self._weights for tensor in written):
            _refuse(f"changes a weight in place, with `{name}`")
        is_for_its_shape = role in ("allocate", "fill") and not written
        sources = frozenset().union(*map(self.require_known, [] if is_for_its_shape else operands))
        result = func(*args, **kwargs)
        results = [*tensors_in(result), *written]
        if sources and (name.startswith(_ROUNDING) or given.get("rounding_mode")):
            _refuse(f"rounds a weight, with `{name}`. {_RULE}")
        if sources and name == "_local_scalar_dense":
            _refuse(f"reads a weight's value on the host. {_RULE}")
        for tensor in results:
            if lost := [source for source in sources if not _holds(tensor.dtype, source)]:
                source, target = dtype_name(lost[0]), dtype_name(tensor.dtype)
                _refuse(f"makes {target} of a {source} weight, with `{name}`. {_RULE}")
            if sources and tensor.untyped_storage().device != self._device:
                _refuse("moves a weight to another device")
            self._mark(tensor, sources)
        return result

    def require_known(self, tensor: Tensor) -> frozenset[torch.dtype]:
        if (sources := self._sources.get(id(tensor.untyped_storage()))) is None:
            _refuse("uses a tensor that is none of its arguments, and that it did not make")
        return sources

    def _mark(self, tensor: Tensor, sources: frozenset[torch.dtype]) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._sources:
            weakref.finalize(storage, self._sources.pop, id(storage))
        self._sources[id(storage)] = sources | self._sources.get(id(storage), frozenset())


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.is_floating_point and wide.itemsize > narrow.itemsize)


def _refuse(problem: str) -> NoReturn:
    raise Refused("unsound_prepare", f"`prepare` {problem}", candidate_line())
