"""Softmax: one row a program, with a loop each for the maximum, the sum and the output."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * cols
    y_ptr += tl.program_id(0) * cols

    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs, mask=offs < cols, other=-float("inf"))
        tops = tl.maximum(tops, x.to(tl.float32))
    top = tl.max(tops, 0)

    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs, mask=offs < cols, other=-float("inf"))
        sums += tl.exp(x.to(tl.float32) - top)
    total = tl.sum(sums, 0)

    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs, mask=offs < cols, other=-float("inf"))
        tl.store(y_ptr + offs, tl.exp(x.to(tl.float32) - top) / total, mask=offs < cols)


def run(x):
    x = x.contiguous()
    rows, cols = x.shape
    y = torch.empty_like(x)
    softmax_kernel[(rows,)](x, y, cols, BLOCK=1024)
    return y
