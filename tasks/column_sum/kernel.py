"""Each program walks down a strip of columns."""

import torch
import triton
import triton.language as tl


@triton.jit
def column_sum_kernel(x_ptr, y_ptr, rows, cols, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, rows, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)[:, None]
        mask = (offs_m < rows) & (offs_n[None, :] < cols)
        sums += tl.load(x_ptr + offs_m * cols + offs_n[None, :], mask=mask, other=0.0)
    tl.store(y_ptr + offs_n, tl.sum(sums, 0), mask=offs_n < cols)


def run(x):
    x = x.contiguous()
    rows, cols = x.shape
    y = torch.empty(cols, dtype=x.dtype, device=x.device)
    column_sum_kernel[(triton.cdiv(cols, 64),)](x, y, rows, cols, BLOCK_M=32, BLOCK_N=64)
    return y
