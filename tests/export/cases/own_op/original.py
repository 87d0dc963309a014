"""A function behind an op of the user's, with a backward that the task never runs."""

import torch


@torch.library.custom_op("shop::square", mutates_args=())
def _square(x: torch.Tensor) -> torch.Tensor:
    return x * x


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _backward(ctx, dy):
    return 2 * dy * ctx.saved_tensors[0]


_square.register_autograd(_backward, setup_context=_save)


def square(x):
    return torch.ops.shop.square(x)
