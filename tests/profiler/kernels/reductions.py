"""Model-written reductions. Keyword arguments plant the bottlenecks."""

import torch
import triton
import triton.language as tl


@triton.jit
def looped_norm_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * n + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        sums += tl.load(x_ptr + start + offs)
    mean = tl.sum(sums) / n
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        centred = tl.load(x_ptr + start + offs) - mean  # norm: second pass
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares) / n)
    for start in range(0, n, BLOCK):
        tl.store(out_ptr + start + offs, (tl.load(x_ptr + start + offs) - mean) * scale)


def looped_norm(x):
    out = torch.empty_like(x)
    looped_norm_kernel[(len(x),)](x, out, x.shape[1], 2048)
    return out


@triton.jit
def norm_kernel(x_ptr, out_ptr, N: tl.constexpr):
    offs = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + offs).to(tl.float32)
    x -= tl.sum(x) / N
    tl.store(out_ptr + offs, x * tl.rsqrt(tl.sum(x * x) / N))


def norm(x, warps=4):
    out = torch.empty_like(x)
    norm_kernel[(len(x),)](x, out, x.shape[1], num_warps=warps)  # norm: launch
    return out


@triton.jit
def max_kernel(x_ptr, out_ptr, n, stride_line, stride_item, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * stride_line
    top = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, n, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs * stride_item, mask=offs < n, other=-float("inf"))  # max: load
        top = tl.maximum(top, x)
    tl.store(out_ptr + tl.program_id(0), tl.max(top))


def line_max(x, axis=1, block=2048):
    out = x.new_empty(x.shape[1 - axis])
    strides = x.stride(1 - axis), x.stride(axis)
    max_kernel[(len(out),)](x, out, x.shape[axis], *strides, block)  # max: launch
    return out


@triton.jit
def column_sum_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr + cols, tl.load(x_ptr + tl.program_id(0) * n + cols))  # sum: atomic


def column_sum(x):
    m, n = x.shape
    out = x.new_zeros(n)
    column_sum_kernel[(m, n // 1024)](x, out, n, 1024)
    return out


@triton.jit
def total_kernel(x_ptr, out_ptr, LANES: tl.constexpr):
    offs = tl.arange(0, 1024)
    x = tl.load(x_ptr + tl.program_id(0) * 1024 + offs)
    tl.atomic_add(out_ptr + 0 * offs, tl.sum(x) if LANES == 1 else x, mask=offs < LANES)


def total(x, lanes):
    out = x.new_zeros(1)
    total_kernel[(x.numel() // 1024,)](x, out, lanes)
    return out


@triton.jit
def chosen_row_kernel(x_ptr, table_ptr, y_ptr, BLOCK: tl.constexpr):
    row, cols = tl.max(tl.load(table_ptr + tl.arange(0, 32)), 0), tl.arange(0, BLOCK)
    tl.store(y_ptr + cols, tl.load(x_ptr + row * BLOCK + cols))


def chosen_row(x, table):
    y = x.new_empty(x.shape[1])
    chosen_row_kernel[(1,)](x, table, y, BLOCK=x.shape[1])
    return y
