"""The shop's kernels."""

import torch
import triton
import triton.language as tl

from .sizes import block_for


@triton.jit
def scale_kernel(x_ptr, w_ptr, y_ptr, cols, gain, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    row = tl.program_id(0) * cols + offs
    x, w = tl.load(x_ptr + row, offs < cols), tl.load(w_ptr + offs, offs < cols)
    tl.store(y_ptr + row, x * w * gain, offs < cols)


def _scaled(x, w, gain):
    assert x.is_cuda
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    scale_kernel[(x.shape[0],)](x, w, y, x.shape[1], gain, BLOCK=block_for(x.shape[1]))
    return y


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, gain):
        ctx.save_for_backward(x, w)
        ctx.gain = gain
        return _scaled(x, w, gain)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return _scaled(dy.contiguous(), w, ctx.gain), (dy * x).sum(0) * ctx.gain, None


def dispatch(x, w, gain=2.0, *, both=False):
    """It has no backward, and a name that the export's own code has too."""
    y = _scaled(x, w, gain)
    return {"y": y, "x": x} if both else y


class Layer(torch.nn.Module):
    def __init__(self, cols, gain=1.0):
        super().__init__()
        self.weight, self.gain = torch.nn.Parameter(torch.ones(cols)), gain

    def forward(self, x):
        return Scale.apply(x, self.weight, self.gain)


def untouched(x):
    return x + 1


if __name__ == "__main__":
    print(untouched(torch.ones(2)))
