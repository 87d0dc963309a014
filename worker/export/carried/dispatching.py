"""Sends a call to the winner if it is one that was verified, and else to the original."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import torch

from flopsmith.worker.export.carried.arguments import (
    call_matches,
    from_op_outputs,
    op_inputs,
    tensors_of,
)
from flopsmith.worker.export.carried.gradients import NO_BACKWARD
from flopsmith.worker.export.carried.guarding import overlap
from flopsmith.worker.export.carried.machines import verified_shapes
from flopsmith.worker.export.carried.operators import Exported, Operator


def dispatch(function: Exported, arguments: dict[str, Any], original: Callable[[], Any]) -> Any:
    tensors = tensors_of(arguments)
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    operator, is_verified = _operator_for(function, arguments, tensors)
    nearest = operator or function.operators[0]
    gradients = nearest.gradients
    # The op's backward runs the forward again, and that must give the same.
    cannot_rerun = nearest.mutates or (nearest.is_random and gradients != "none")
    if operator is not None and not (learns and cannot_rerun):
        compiling = torch.compiler.is_compiling()
        # The original's backward needs the original's forward, so the winner would only add time.
        is_needless = learns and gradients == "original" and not compiling
        if not is_needless and (is_verified or (operator.can_fall_back and (compiling or learns))):
            inputs = op_inputs(operator.form, arguments)
            op = operator.winner_op if is_verified else operator.original_op
            return from_op_outputs(operator.returns, op(*inputs), inputs)
    if learns and gradients == "none" and nearest.mutates:  # Autograd would miss the change.
        raise RuntimeError(NO_BACKWARD)
    if learns and function.reference is not None:
        return function.reference(**arguments)
    return original()


def _operator_for(
    function: Exported, arguments: dict[str, Any], tensors: list[torch.Tensor]
) -> tuple[Operator | None, bool]:
    """The one whose schema fits, if any, and whether this very call was verified."""
    fitting = [e for e in function.operators if _fits(e, arguments)]
    if not fitting:
        return None, False
    device = tensors[0].device
    # Under autocast, PyTorch's own operators and `custom_fwd` give other dtypes.
    if function.heeds_autocast and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return None, False
    shapes = verified_shapes(device)
    for operator in fitting:
        if operator.mutates and _repeats_a_tensor(tensors):
            return None, False
        for call in operator.calls:
            if call["shapes"] in shapes and call_matches(
                call["arguments"], arguments, exactly=True
            ):
                return operator, True
    for operator in fitting[1:]:  # They differ in what they return.
        for call in operator.calls:
            if call_matches(call["arguments"], arguments, exactly=True):
                return operator, False
    return fitting[0], False


def _fits(operator: Operator, arguments: dict[str, Any]) -> bool:
    if not call_matches(operator.form, arguments, exactly=False):
        return False
    inputs = op_inputs(operator.form, arguments)
    return all(any(bool(inputs[at] == each) for each in values) for at, values in operator.flags)


def _repeats_a_tensor(tensors: list[torch.Tensor]) -> bool:
    if torch.compiler.is_compiling():  # It cannot ask about memory here, so the op does.
        return any(each is other for index, each in enumerate(tensors) for other in tensors[:index])
    if len({each.untyped_storage() for each in tensors}) == len(tensors):
        return False
    return any(overlap(*pair) for pair in combinations(tensors, 2))
