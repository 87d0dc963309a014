import torch
import triton
import triton.language as tl


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def scan(x_ptr, sums_ptr, top_ptr, cols, BLOCK: tl.constexpr):
    row, offs = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + offs, mask=offs < cols, other=0.0)
    tl.store(sums_ptr + row * cols + offs, tl.cumsum(x, 0), mask=offs < cols)
    tl.store(top_ptr + row, tl.max(tl.where(offs < cols, x, -float("inf")), 0))


def run(x):
    rows, cols = x.shape
    sums, top = torch.empty_like(x), x.new_empty(rows)
    scan[(rows,)](x, sums, top, cols, BLOCK=triton.next_power_of_2(cols))
    return sums, top
