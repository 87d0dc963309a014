"""One row a program, with a loop each for the mean, the variance and the output."""

import torch
import triton
import triton.language as tl


@triton.jit
def layernorm_kernel(x_ptr, weight_ptr, bias_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * cols
    y_ptr += tl.program_id(0) * cols

    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + offs, mask=offs < cols, other=0.0).to(tl.float32)
    mean = tl.sum(sums, 0) / cols

    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs, mask=offs < cols, other=0.0).to(tl.float32)
        centred = tl.where(offs < cols, x - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares, 0) / cols + 1e-5)

    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs, mask=offs < cols).to(tl.float32)
        weight = tl.load(weight_ptr + offs, mask=offs < cols)
        bias = tl.load(bias_ptr + offs, mask=offs < cols)
        tl.store(y_ptr + offs, (x - mean) * scale * weight + bias, mask=offs < cols)


def run(x, weight, bias):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    rows, cols = x.shape
    y = torch.empty_like(x)
    layernorm_kernel[(rows,)](x, weight, bias, y, cols, BLOCK=1024)
    return y
