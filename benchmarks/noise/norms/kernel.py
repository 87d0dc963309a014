import torch
import triton
import triton.language as tl


@triton.jit
def squares_kernel(x_ptr, total_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n, other=0.0)
    tl.atomic_add(total_ptr, tl.sum(x * x, 0))


@triton.jit
def scale_kernel(x_ptr, total_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < n) / tl.sqrt(tl.load(total_ptr) / n), i < n)


def run(x):
    grid = (triton.cdiv(x.numel(), 8192),)
    for _ in range(3):
        total, x = x.new_zeros(1), x.clone()
        squares_kernel[grid](x, total, x.numel(), BLOCK=8192)
    y = torch.empty_like(x)
    scale_kernel[grid](x, total, y, x.numel(), BLOCK=8192)
    return y
