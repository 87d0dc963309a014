import torch
import triton
import triton.language as tl


@triton.jit
def _product(a_ptr, b_ptr, c_ptr, add_ptr, y_ptr, gain, ADD: tl.constexpr):
    at = tl.program_id(0)
    y = tl.load(a_ptr + at) * tl.load(b_ptr + at) * tl.load(c_ptr + at) * gain
    tl.store(y_ptr + at, y + tl.load(add_ptr + at) if ADD else y)


def _launch(a, b, c, add=None, gain=1.0):
    y = torch.empty_like(a)
    _product[(len(a),)](a, b, c, a if add is None else add, y, gain, ADD=add is not None)
    return y


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, bias):
        ctx.save_for_backward(x, w)
        return _launch(x, x, w, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        (x, w), dy = ctx.saved_tensors, dy.contiguous()
        return _launch(dy, x, w, gain=2.0), _launch(dy, x, x), None


def affine(x, w, bias):
    return Affine.apply(x, w, bias)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.bias = torch.nn.Parameter(torch.ones(5)), torch.nn.Parameter(torch.ones(5))

    def forward(self, x):
        return Affine.apply(x, self.w, self.bias)
