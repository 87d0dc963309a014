"""Gives an op the gradients of another function, by running that one again in the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

NO_BACKWARD = (
    "The original gives no gradient for this input, so neither does the exported op. Call it "
    "under torch.no_grad(), or detach its inputs."
)
Forward = Callable[[list[Any]], list[torch.Tensor]]
Backward = Callable[..., list[torch.Tensor]]


def register_gradients(op: Any, backward: Backward) -> None:
    """`backward(upstream, wanted, *inputs)` returns the gradients of the wanted inputs."""

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.numbers = [None if isinstance(each, torch.Tensor) else each for each in inputs]
        ctx.save_for_backward(*(each for each in inputs if isinstance(each, torch.Tensor)))

    def restore(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        inputs = [next(tensors) if each is None else each for each in ctx.numbers]
        found = iter(backward(list(upstream), list(ctx.needs_input_grad), *inputs))
        return tuple(next(found) if wanted else None for wanted in ctx.needs_input_grad)

    op.register_autograd(restore, setup_context=save)


def traced_backward(forward: Forward) -> Backward:
    """For plain PyTorch, which a compiler can fuse, and which has gradients of any order."""

    def backward(upstream: list[torch.Tensor], wanted: list[bool], *inputs: Any) -> list[Any]:
        def own(each: torch.Tensor) -> torch.Tensor:
            return each.view_as(each) if again else each.detach().requires_grad_()

        again = torch.is_grad_enabled()
        values = [own(e) if is_wanted else e for e, is_wanted in zip(inputs, wanted, strict=True)]
        return differentiate(forward, values, wanted, upstream)

    return backward


def opaque_backward(name: str, parameters: str, forward: Forward | None) -> Backward:
    """For Triton code, which may change its arguments, and which a compiler need not follow."""

    def backward(upstream: list[torch.Tensor], wanted: list[bool], *inputs: Any) -> list[Any]:
        if forward is None:
            raise RuntimeError(NO_BACKWARD)
        with _autograd_inside_an_op():
            values = [
                each.detach().clone().requires_grad_() if is_wanted else each
                for each, is_wanted in zip(inputs, wanted, strict=True)
            ]
            upstream = [each.clone(memory_format=torch.contiguous_format) for each in upstream]
            found = differentiate(forward, values, wanted, upstream)
        return [each.clone(memory_format=torch.contiguous_format) for each in found]

    def shapes(upstream: list[torch.Tensor], wanted: list[bool], *inputs: Any) -> list[Any]:
        return [
            e.new_empty(e.shape) for e, is_wanted in zip(inputs, wanted, strict=True) if is_wanted
        ]

    schema = f"(Tensor[] upstream_, bool[] wanted_, {parameters}) -> Tensor[]"
    op = torch.library.custom_op(name, backward, mutates_args=(), schema=schema)
    op.register_fake(shapes)
    return op


def differentiate(
    forward: Forward, values: list[Any], wanted: list[bool], upstream: list[Any]
) -> list[Any]:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        pairs = [
            each for each in zip(forward(values), upstream, strict=True) if each[0].requires_grad
        ]
    if not pairs:
        raise RuntimeError(NO_BACKWARD)
    outputs, upstream = [each[0] for each in pairs], [each[1] for each in pairs]
    inputs = [each for each, is_wanted in zip(values, wanted, strict=True) if is_wanted]
    return list(
        torch.autograd.grad(outputs, inputs, upstream, create_graph=again, materialize_grads=True)
    )


def _autograd_inside_an_op() -> ExitStack:
    """PyTorch runs an op's code below autograd, where `enable_grad` alone does nothing."""
    stack, keys = ExitStack(), torch._C.DispatchKey
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
    return stack
