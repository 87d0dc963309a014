"""Functions whose effects depend on a flag or on the random state."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scale(x_ptr, y_ptr, gain):
    at = tl.program_id(0)
    tl.store(y_ptr + at, tl.load(x_ptr + at) * gain)


def _scaled(x, y, gain):
    _scale[(len(x),)](x, y, gain)
    return y


def halve(x, inplace):
    return _scaled(x, x if inplace else torch.empty_like(x), 0.5)


class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gain = int(torch.randint(1, 1000, (1,)).item())
        return _scaled(x, torch.empty_like(x), ctx.gain)

    @staticmethod
    def backward(ctx, dy):
        return _scaled(dy.contiguous(), torch.empty_like(dy), ctx.gain)
