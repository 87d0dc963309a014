"""Finds out which gradients the original has, and with which of them the winner was judged."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from flopsmith.protocol.export import DescribeGradients, FunctionGradients, GradientReport
from flopsmith.worker.export.autocast import autocast_matters
from flopsmith.worker.export.runtime.task_calls import (
    AutogradCall,
    NoGradient,
    TaskCall,
    inference,
)
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.runtime.calls import Caller, learnable, weights_of
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.triton_api.hooks import intercepted

_DEEPEST = 8
"""How many levels of objects are searched for the tensors that a global holds."""


def describe_gradients(workspace: Workspace, job: DescribeGradients) -> GradientReport:
    module = workspace.load_beside("start", job.start)
    holders, hidden = _tensor_holders(module), list(global_leaves(module).values())
    winners = workspace.load_beside("winner", job.winner)
    original, winner = Caller(module), Caller(winners)
    functions, by_kernels = {}, False
    for function, calls in workspace.ordinary_calls().items():
        with requiring_grad(hidden):
            is_differentiable = any(_is_differentiable(original, call) for call in calls)
        with workspace.surroundings():
            functions[function] = _function_gradients(original, winner, calls, is_differentiable)
        trained = [call for call in calls if call.is_trained]
        by_kernels |= any(_launches_in_backward(winner, call, workspace) for call in trained)
        if trained or workspace.original_is_pytorch:
            heeds = autocast_matters(module, winners, calls, workspace.on_gpu)
            functions[function] = replace(functions[function], heeds_autocast=heeds)
    return GradientReport(functions, holders, workspace.original_is_pytorch, by_kernels)


def _launches_in_backward(winner: Caller, call: TaskCall, workspace: Workspace) -> bool:
    in_backward: list[bool] = []

    def note(launch: Callable[[], Any]) -> Any:
        in_backward.append(torch._C._current_graph_task_id() >= 0)
        return launch()

    watching = intercepted(workspace.on_gpu, note, lambda benchmark: benchmark())
    with suppress(Exception), call.surroundings(), watching:
        winner(*call.arguments())
    return any(in_backward)


@contextmanager
def requiring_grad(tensors: list[torch.Tensor], wanted: bool = True) -> Iterator[None]:
    before = [tensor.requires_grad for tensor in tensors]
    for tensor in tensors:
        tensor.requires_grad_(wanted)
    try:
        yield
    finally:
        for tensor, required in zip(tensors, before, strict=True):
            tensor.requires_grad_(required)


def in_mode(training: bool, arguments: Arguments) -> Arguments:
    """The call with its module in this mode, and seeded, since it may then draw random numbers."""
    *values, how = arguments
    return (*values, {"seed": 0} | how | {"training": training})


def _is_differentiable(caller: Caller, call: TaskCall) -> bool:
    if "grid" in call.how:
        return False
    for training in (False, True) if "init" in call.how else (False,):
        arguments = in_mode(training, call.arguments())
        try:
            with call.surroundings():
                recorded = AutogradCall(caller, learnable(caller, arguments), arguments)
                if recorded.computes_a_differentiable_output:
                    with suppress(NoGradient):  # Only a global needs one.
                        recorded.gradients()
                    return True
        except NotImplementedError:  # An `autograd.Function` without a backward.
            continue
        except Exception:  # Such a call is left to the original, which may take other ones.
            return True
    return False


def _function_gradients(
    original: Caller, winner: Caller, calls: list[TaskCall], is_differentiable: bool
) -> FunctionGradients:
    judged: set[int | str] = set()
    tensors: set[int | str] = set()
    judged_weights, weights = set[str](), set[str]()
    for call in calls:
        how, arguments = call.how, call.arguments()
        keys = [*range(len(how["args"])), *how["kwargs"]]
        for key, name, value in zip(keys, call.names, arguments, strict=False):
            if name in call.wrt:
                judged.add(key)
            if value is None or any(tensor.is_floating_point() for tensor in tensors_in(value)):
                tensors.add(key)
        judged_weights |= set(how["weights"]) & set(call.wrt)
        weights |= set(how["weights"]) & set(learnable(original, arguments))
    return FunctionGradients(
        is_differentiable,
        judged=sorted(judged, key=str),
        unjudged=sorted(tensors - judged, key=str),
        judged_weights=sorted(judged_weights),
        has_unjudged_weights=bool(weights - judged_weights),
        renamed_weights=_renamed_weights(winner, calls),
        only_mode=_only_mode(original, calls) if is_differentiable else None,
    )


def _renamed_weights(winner: Caller, calls: list[TaskCall]) -> dict[str, str]:
    """For each weight that has another name in the winner's module, its name in the original."""
    renamed: dict[str, str] = {}
    for call in (call for call in calls if call.how["weights"]):
        arguments = call.arguments()
        given = {id(value): name for name, value in zip(call.names, arguments, strict=False)}
        with winner.bound(arguments) as bound:
            held = weights_of(bound.function) if isinstance(bound.function, torch.nn.Module) else {}
        renamed |= {name: given.get(id(weight), name) for name, weight in held.items()}
    return {name: old for name, old in renamed.items() if name != old}


def _only_mode(caller: Caller, calls: list[TaskCall]) -> bool | None:
    """A module's `training` in all judged calls, if it computes something else in the other."""
    modes = {bool(call.how.get("training")) for call in calls if "init" in call.how}
    if len(modes) != 1:
        return None
    training = modes.pop()

    def run(mode: bool, arguments: Arguments) -> object:
        return inference(caller, in_mode(mode, arguments))

    try:
        for call in calls:
            judged, other = partial(run, training), partial(run, not training)
            call.require(other, judged, call.has_pytorch_reference)
    except Exception:
        return training
    return None


def _tensor_holders(module: ModuleType) -> list[str]:
    """The globals that hold a tensor, however indirectly, or that are waiting for a value."""
    return [
        name
        for name, value in _globals_of(module)
        if value is None
        or (isinstance(value, dict | list) and not value)
        or any(_tensors_below(value, name, module, set()))
    ]


def global_leaves(module: ModuleType) -> dict[str, torch.Tensor]:
    """The tensors in its globals that could have a gradient, by their path in the original."""
    found: dict[torch.Tensor, str] = {}
    for name, value in sorted(_globals_of(module), key=lambda pair: pair[0]):
        for path, tensor in _tensors_below(value, name.removesuffix("_original"), module, set()):
            if tensor.is_leaf and tensor.is_floating_point():
                found.setdefault(tensor, path)
    return {path: tensor for tensor, path in found.items()}


def _globals_of(module: ModuleType) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(module).items() if not name.startswith("__")]


def _tensors_below(
    value: Any, path: str, module: ModuleType, seen: set[int], depth: int = _DEEPEST
) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for name, held in _held_by(value, module).items():
            yield from _tensors_below(held, f"{path}.{name}", module, seen, depth - 1)


def _held_by(value: Any, module: ModuleType) -> dict[Any, Any]:
    """The values that it refers to directly, by key or name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if not (isinstance(value, torch.nn.Module | SimpleNamespace) or _is_the_users(value)):
        return {}
    held = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("__")}
    if isinstance(value, FunctionType):
        code, cells = value.__code__, value.__closure__ or ()
        held |= dict(zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True))
        if value.__globals__ is not vars(module):  # The file's own are listed by their names.
            held |= {name: value.__globals__.get(name) for name in code.co_names}
    return held


def _is_the_users(value: Any) -> bool:
    """Whether it comes from a file of the user's, all of which lie in the runner's folder."""
    if not isinstance(value, ModuleType):
        value = sys.modules.get(str(getattr(value, "__module__", None)))
    file = getattr(value, "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.startswith(str(Path.cwd()))
