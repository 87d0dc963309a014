import torch
import triton
import triton.language as tl


@triton.jit
def turn(x_ptr, y_ptr, rows, cols, TILE: tl.constexpr):
    r = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    c = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = (r < rows) & (c < cols)
    tl.store(y_ptr + c * rows + r, tl.load(x_ptr + r * cols + c, mask=mask), mask=mask)


@triton.jit
def move(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offs, tl.load(x_ptr + offs, mask=offs < n), mask=offs < n)


def copied(x):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    move[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


def turned(x):
    rows, cols = x.shape
    y = torch.empty((cols, rows), dtype=x.dtype, device=x.device)
    turn[(triton.cdiv(rows, 64), triton.cdiv(cols, 64))](x, y, rows, cols, TILE=64)
    return y


def run(x):
    return turned(x)
