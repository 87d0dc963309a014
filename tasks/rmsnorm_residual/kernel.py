"""One kernel for the sum, and one that normalises a row in two loops."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x_ptr, residual_ptr, h_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < count
    h = tl.load(x_ptr + offs, mask=mask) + tl.load(residual_ptr + offs, mask=mask)
    tl.store(h_ptr + offs, h, mask=mask)


@triton.jit
def rmsnorm_kernel(h_ptr, weight_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    h_ptr += tl.program_id(0) * cols
    y_ptr += tl.program_id(0) * cols

    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        h = tl.load(h_ptr + offs, mask=offs < cols, other=0.0).to(tl.float32)
        squares += h * h
    scale = tl.rsqrt(tl.sum(squares, 0) / cols + 1e-6)

    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        h = tl.load(h_ptr + offs, mask=offs < cols).to(tl.float32)
        weight = tl.load(weight_ptr + offs, mask=offs < cols)
        tl.store(y_ptr + offs, h * scale * weight, mask=offs < cols)


def run(x, residual, weight):
    x, residual, weight = x.contiguous(), residual.contiguous(), weight.contiguous()
    rows, cols = x.shape
    h, y = torch.empty_like(x), torch.empty_like(x)
    add_kernel[(triton.cdiv(rows * cols, 1024),)](x, residual, h, rows * cols, BLOCK=1024)
    rmsnorm_kernel[(rows,)](h, weight, y, cols, BLOCK=1024)
    return y, h
