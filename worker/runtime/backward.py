"""The backward pass of a described call, and the upstream gradients that it starts from.

These options of the call, which the judge sets, say how it goes:

- `upstream`: a gradient or None for each tensor of the result. They are inputs like any other.
- `strided_upstream`, `broadcast_upstream`: the gradients get such a layout.
- `dense_reference`: the reference gets their values contiguous, as it may not heed their layout.
- `only_output`: the place of the one tensor in the result that the loss depends on.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.worker.no_gpu import real_device
from flopsmith.worker.tensors import Arguments, map_tensors, tensors_in


class ForwardPass(NamedTuple):
    """A forward pass under autograd."""

    arguments: Arguments
    leaves: list[Tensor]
    spare_leaves: list[Tensor]
    """Their gradients are computed and dropped."""
    result: Any

    @property
    def outputs(self) -> list[Tensor | None]:
        """The tensors of its result, with None for those that have no gradient."""
        return [tensor if tensor.requires_grad else None for tensor in tensors_in(self.result)]

    def backward(self, retain_graph: bool = False) -> Any:
        """The result, and the gradients of the leaves."""
        how = self.arguments[-1]
        given, only = _upstream(self.outputs, how), how.get("only_output")
        pairs = [
            (output, gradient.clone() if retain_graph else gradient)  # A backward may write to it.
            for at, (output, gradient) in enumerate(zip(self.outputs, given, strict=True))
            if output is not None and gradient is not None and only in (None, at)
        ]
        if not pairs:
            raise Refused(
                "no_gradient",
                f"its result has no gradient with respect to `{how['wrt'][0]}`: a Triton launch "
                "needs an `autograd.Function` around it",
            )
        outputs, upstream = zip(*pairs, strict=True)
        # On a GPU it would run on another thread, away from all that watches this one.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(
                outputs,
                [*self.leaves, *self.spare_leaves],
                upstream,
                retain_graph=retain_graph,
                allow_unused=True,
                materialize_grads=only is not None,
            )
        return map_tensors(Tensor.detach, (self.result, gradients[: len(self.leaves)]))


def _upstream(outputs: list[Tensor | None], how: dict[str, Any]) -> list[Tensor | None]:
    given, strided = how.get("upstream", []), how.get("strided_upstream", False)
    fits = len(given) == len(outputs) and all(
        output is None or gradient is None or output.shape == gradient.shape
        for output, gradient in zip(outputs, given, strict=True)
    )
    if strided or not fits:  # An output's size may depend on the data.
        given = [None if output is None else fixed_gradient(output, strided) for output in outputs]
    if how.get("broadcast_upstream"):  # As after `.sum()`.
        given = map_tensors(lambda one: one.as_strided(one.shape, [0] * one.dim()), given)
    if how.get("dense_reference") and how.get("in_order"):
        given = map_tensors(Tensor.contiguous, given)
    return list(given)


def fixed_gradient(output: Tensor, strided: bool) -> Tensor:
    """An upstream gradient that is the same in every process, and in any precision."""
    width = 2 if strided else 1
    steps = torch.arange(output.numel() * width, device=real_device(output)) // width
    return ((steps * 37 % 61 - 30) / 32).to(output.dtype).view(*output.shape, width)[..., 0]


def with_options(arguments: Arguments, **options: Any) -> Arguments:
    return (*arguments[:-1], arguments[-1] | options)


def upstream_places(arguments: Arguments) -> list[int]:
    """Where the upstream gradients are among a call's tensors, in the order of `tensors_in`."""
    how = arguments[-1] if arguments and isinstance(arguments[-1], dict) else {}
    if not how.get("wrt"):
        return []
    calls = [arguments, *how.get("interleaved", ())]
    upstream = {id(tensor) for call in calls for tensor in tensors_in(call[-1].get("upstream"))}
    return [at for at, tensor in enumerate(tensors_in(arguments)) if id(tensor) in upstream]
