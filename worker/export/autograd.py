"""Finds out which gradients the original has, and with which of them the winner was judged."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from flopsmith.protocol.codec import Message
from flopsmith.worker.export.carried.cases import (
    Case,
    NoGradient,
    Recorded,
    inference,
    learnable,
)
from flopsmith.worker.export.globals import global_leaves, tensor_holders
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.runtime.calls import Caller, weights_of
from flopsmith.worker.tensors import Arguments, tensors_in


def autograd(stage: Stage, start: str, winner: str) -> Message:
    original = stage.load_beside("start", start)
    holders, hidden = tensor_holders(original), list(global_leaves(original).values())
    caller, winners = Caller(original), Caller(stage.load_beside("winner", winner))
    entries = {}
    for function, cases in stage.ordinary_cases().items():
        with requiring_grad(hidden):
            is_differentiable = any(_is_differentiable(stage, caller, case) for case in cases)
        with stage.surroundings():
            entries[function] = {
                "is_differentiable": is_differentiable,
                **_judged_gradients(caller, cases),
                "renamed_weights": _renamed_weights(winners, cases),
                "only_mode": _only_mode(caller, cases) if is_differentiable else None,
            }
    is_pytorch = bool(getattr(stage.task, "LIBRARY_CALLS", False))
    return {"entries": entries, "tensor_holders": holders, "is_pytorch": is_pytorch}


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
    """With a seed, since a module may draw random numbers in that mode."""
    *values, how = arguments
    return (*values, {"seed": 0} | how | {"training": training})


def _is_differentiable(stage: Stage, caller: Caller, case: Case) -> bool:
    if "grid" in case.how:
        return False
    for training in (False, True) if "init" in case.how else (False,):
        arguments = in_mode(training, case.arguments())
        try:
            with stage.surroundings():
                call = Recorded(caller, learnable(caller, arguments), arguments)
                if call.computes_a_differentiable_output:
                    with suppress(NoGradient):  # Only a global needs one.
                        call.gradients()
                    return True
        except NotImplementedError:  # An `autograd.Function` without a backward.
            continue
        except Exception:  # Such a call is left to the original, which may take other ones.
            return True
    return False


def _judged_gradients(caller: Caller, cases: list[Case]) -> Message:
    """An argument is known by its position, or by its keyword."""
    judged: set[int | str] = set()
    tensors: set[int | str] = set()
    judged_weights, weights = set[str](), set[str]()
    for case in cases:
        how, arguments = case.how, case.arguments()
        wrt = how.get("wrt") or []
        keys = [*range(len(how["args"])), *how["kwargs"]]
        for key, name, value in zip(keys, case.names, arguments, strict=False):
            if name in wrt:
                judged.add(key)
            if value is None or any(tensor.is_floating_point() for tensor in tensors_in(value)):
                tensors.add(key)
        judged_weights |= set(how["weights"]) & set(wrt)
        weights |= set(how["weights"]) & set(learnable(caller, arguments))
    return {
        "judged": sorted(judged, key=str),
        "unjudged": sorted(tensors - judged, key=str),
        "judged_weights": sorted(judged_weights),
        "has_unjudged_weights": bool(weights - judged_weights),
    }


def _renamed_weights(winner: Caller, cases: list[Case]) -> dict[str, str]:
    """For each weight that has another name in the winner's module, its name in the original."""
    renamed: dict[str, str] = {}
    for case in (case for case in cases if case.how["weights"]):
        arguments = case.arguments()
        given = {id(value): name for name, value in zip(case.names, arguments, strict=False)}
        with winner.bound(arguments) as call:
            assert isinstance(call.function, torch.nn.Module)
            held = weights_of(call.function)
        renamed |= {name: given.get(id(weight), name) for name, weight in held.items()}
    return {name: old for name, old in renamed.items() if name != old}


def _only_mode(caller: Caller, cases: list[Case]) -> bool | None:
    """A module's `training` in all judged calls, if it computes something else in the other."""
    modes = {bool(case.how.get("training")) for case in cases if "init" in case.how}
    if len(modes) != 1:
        return None
    training = modes.pop()

    def run(mode: bool, arguments: Arguments) -> object:
        return inference(caller, in_mode(mode, arguments))

    try:
        for case in cases:
            judged, other = partial(run, training), partial(run, not training)
            case.require(other, judged, case.has_pytorch_reference)
    except Exception:
        return training
    return None
