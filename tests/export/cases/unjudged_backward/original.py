"""Triton code with a backward, which the task never runs."""

import torch
import triton
import triton.language as tl


@triton.jit
def _square(x_ptr, y_ptr, slope_ptr):
    at = tl.program_id(0)
    x = tl.load(x_ptr + at)
    tl.store(y_ptr + at, x * x)
    tl.store(slope_ptr + at, 2 * x)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, slope = torch.empty_like(x), torch.zeros_like(x)
        _square[(len(x),)](x, y, slope)
        ctx.save_for_backward(slope)
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0]


square = Square.apply


def squared(x):
    return Square.apply(x)
