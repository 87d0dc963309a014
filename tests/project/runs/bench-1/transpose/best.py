"""Each program reads one tile and writes it turned."""

import torch
import triton
import triton.language as tl


@triton.jit
def transpose_kernel(x_ptr, y_ptr, rows, cols, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < rows) & (offs_n < cols)
    tile = tl.load(x_ptr + offs_m * cols + offs_n, mask=mask)
    tl.store(y_ptr + offs_n * rows + offs_m, tile, mask=mask)


def run(x):
    x = x.contiguous()
    rows, cols = x.shape
    y = torch.empty((cols, rows), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(rows, 32), triton.cdiv(cols, 32))
    transpose_kernel[grid](x, y, rows, cols, BLOCK_M=32, BLOCK_N=32)
    return y
