"""Checks that a call outside the winner's domain runs the original, on tensors without values."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from flopsmith.protocol.domain import Condition, Domain, SizeLimit
from flopsmith.worker.arena import layout_of, on_meta
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.runtime.calls import Caller, names_in
from flopsmith.worker.tensors import Arguments, dtype_name, map_tensors
from flopsmith.worker.triton_api.hooks import given_grids

_MOST_LINES = 20_000
"""Host code may loop over an axis that has been made very long."""
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int8)
_NO_VALUE = object()


class _TooLong(BaseException):
    pass


@dataclass
class Conduct:
    """What a file did in one call, in which no kernel ran."""

    lines: list[int] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)


def outside_calls(domain: Domain, arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
    """For each condition and limit, the name of an argument, and the call with it just outside."""
    arguments = map_tensors(lambda tensor: on_meta(layout_of(tensor)), arguments)
    rules: list[Condition | SizeLimit] = [*domain.conditions, *domain.limits]
    for rule in rules:
        key = rule.argument if isinstance(rule, Condition) else rule.factors[0].argument
        names, positional = names_in(arguments), arguments[-1]["args"]
        name = key if isinstance(key, str) else dict(enumerate(positional)).get(key, "")
        *values, how = arguments
        if (
            name := name.removeprefix("self.")
        ) and name not in names:  # It was left at its default.
            values.insert(at := len(positional) + len(how["kwargs"]), None)
            how = how | {"kwargs": [*how["kwargs"], name]}
        elif name:
            at = names.index(name)
        else:
            continue
        given = values[at]
        values[at] = _breaking(rule, given) if isinstance(rule, Condition) else _past(rule, given)
        if values[at] is not _NO_VALUE:
            yield name, (*values, how | {"wrt": []})


def conduct_of(workspace: Workspace, module: ModuleType, arguments: Arguments) -> Conduct:
    conduct, caller = Conduct(), Caller(module)

    def note(frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if frame.f_code.co_filename != module.__file__:
            return None
        conduct.lines += [frame.f_lineno] * (event == "line")
        if len(conduct.lines) > _MOST_LINES:
            raise _TooLong
        return note

    def launcher(real: Any, kernel: Any, grid: Any) -> Callable[..., None]:
        while not hasattr(kernel, "__name__"):  # An autotuner or heuristics.
            kernel = kernel.fn
        return lambda *_, **__: conduct.launches.append(kernel.__name__)

    earlier = sys.gettrace()
    try:
        with (
            workspace.surroundings("meta"),
            torch.no_grad(),
            given_grids(launcher),
            caller.bound(arguments) as call,
        ):
            sys.settrace(note)
            call()
    except _TooLong:
        conduct.launches = []
    except Exception:  # The original need not take such a call. It only has to get it.
        pass
    finally:
        sys.settrace(earlier)
    return conduct


def _breaking(condition: Condition, given: Any) -> Any:
    allowed: list[Any] = condition.allowed
    if condition.feature == "range":
        low, high = allowed
        return high + 1 if high is not None else _NO_VALUE if low is None else low - 1
    if condition.feature == "value":
        numbers = [value for value in allowed if type(value) in (int, float)]
        others = [max(numbers) + 1] if numbers else [True, False, "another"]
        return next((value for value in others if value not in allowed), _NO_VALUE)
    if not isinstance(given, Tensor):
        return _NO_VALUE
    if condition.feature == "dtype":
        return next((given.to(d) for d in _DTYPES if dtype_name(d) not in allowed), _NO_VALUE)
    if condition.feature == "rank":
        return given[(None,) * max(max(allowed) + 1 - given.dim(), 0)]
    if condition.feature == "nonempty":
        return given[:0] if given.dim() else _NO_VALUE
    strided = given.new_empty(*given.shape, 2)[..., 0]
    return _NO_VALUE if strided.is_contiguous() else strided


def _past(limit: SizeLimit, given: Any) -> Any:
    factor = limit.factors[0]
    if factor.kind == "value":
        return limit.most + 1
    if not (
        isinstance(given, Tensor) and given.dim() >= max(-(factor.start or factor.stop or 0), 1)
    ):
        return _NO_VALUE
    shape = [max(size, 1) for size in given.shape]
    shape[factor.start or 0] = limit.most + 1
    return given.new_empty(shape)
