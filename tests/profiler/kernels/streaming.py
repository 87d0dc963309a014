"""Model-written element-wise and layout kernels. Keyword arguments plant the bottlenecks."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n)  # add: load
    y = tl.load(y_ptr + offs, mask=offs < n)
    tl.store(out_ptr + offs, x + y, mask=offs < n)


def add(x, y, block=2048, **options):
    out, n = torch.empty_like(x), x.numel()
    add_kernel[(triton.cdiv(n, block),)](x, y, out, n, block, **options)  # add: launch
    return out


def add_twice(x, y):
    return add(add(x, y), y)


def add_after_copy(x, y):
    return add(x.contiguous(), y)  # copy


def add_by_rows(x, y):
    out, n = torch.empty_like(x), x.shape[1]
    for row in range(x.shape[0]):
        add_kernel[(triton.cdiv(n, 1024),)](x[row], y[row], out[row], n, 1024)  # row: launch
    return out


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    while start < n:
        offs = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + offs, 2 * tl.load(x_ptr + offs, mask=offs < n), mask=offs < n)
        start += tl.num_programs(0) * BLOCK


def scale(x, programs):
    out = torch.empty_like(x)
    scale_kernel[(programs,)](x, out, x.numel(), 2048)  # scale: launch
    return out


@triton.jit
def transpose_kernel(x_ptr, out_ptr, m, n, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    tl.store(out_ptr + cols * m + rows, tl.load(x_ptr + rows * n + cols))  # transpose: store


def transpose(x, rows=128, cols=128):
    m, n = x.shape
    out = x.new_empty((n, m))
    transpose_kernel[(m // rows, n // cols)](x, out, m, n, rows, cols, num_warps=8)
    return out


@triton.jit
def gather_kernel(table_ptr, ids_ptr, out_ptr, WIDTH: tl.constexpr):
    offs = tl.arange(0, WIDTH)
    row = tl.load(table_ptr + tl.load(ids_ptr + tl.program_id(0)) * WIDTH + offs)
    tl.store(out_ptr + tl.program_id(0) * WIDTH + offs, row)


def gather(table, ids):
    out = table.new_empty((len(ids), table.shape[1]))
    gather_kernel[(len(ids),)](table, ids, out, table.shape[1])
    return out


@triton.jit
def iterate_kernel(x_ptr, out_ptr, steps, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs)
    for _ in range(steps):
        x = tl.exp(-x * x)  # iterate
    tl.store(out_ptr + offs, x)


def iterate(x):
    out = torch.empty_like(x)
    iterate_kernel[(x.numel() // 1024,)](x, out, 100, 1024)
    return out
