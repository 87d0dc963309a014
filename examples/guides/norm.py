"""An RMS norm as one would write it first: two passes over each row, in small blocks."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(x_ptr, weight_ptr, y_ptr, cols, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * cols
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + col, mask=col < cols, other=0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares, 0) / cols + eps)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + col, mask=col < cols).to(tl.float32)
        weight = tl.load(weight_ptr + col, mask=col < cols)
        tl.store(y_ptr + row + col, x * scale * weight, mask=col < cols)


def rms_norm(x, weight, eps=1e-6):
    x = x.contiguous()
    y = torch.empty_like(x)
    rows, cols = x.shape
    rms_norm_kernel[(rows,)](x, weight.contiguous(), y, cols, eps, BLOCK=128)
    return y
