"""The gate of a SwiGLU layer, with one kernel for each pass."""

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(a_ptr, b_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(a_ptr + at, mask=at < n).to(tl.float32)
    b = tl.load(b_ptr + at, mask=at < n).to(tl.float32)
    tl.store(y_ptr + at, a * tl.sigmoid(a) * b, mask=at < n)


@triton.jit
def backward_kernel(a_ptr, b_ptr, dy_ptr, da_ptr, db_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(a_ptr + at, mask=at < n).to(tl.float32)
    b = tl.load(b_ptr + at, mask=at < n).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=at < n).to(tl.float32)
    sigmoid = tl.sigmoid(a)
    tl.store(da_ptr + at, dy * b * sigmoid * (1 + a * (1 - sigmoid)), mask=at < n)
    tl.store(db_ptr + at, dy * a * sigmoid, mask=at < n)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b = a.contiguous(), b.contiguous()
        y, n = torch.empty_like(a), a.numel()
        forward_kernel[(triton.cdiv(n, 1024),)](a, b, y, n, BLOCK=1024)
        ctx.save_for_backward(a, b)
        return y

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db, n = torch.empty_like(a), torch.empty_like(b), a.numel()
        backward_kernel[(triton.cdiv(n, 1024),)](a, b, dy.contiguous(), da, db, n, BLOCK=1024)
        return da, db


def gate(a, b):
    return Gate.apply(a, b)
