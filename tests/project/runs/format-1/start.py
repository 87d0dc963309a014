import torch
import triton
import triton.language as tl


@triton.jit
def _step(x_ptr, y_ptr, n, FACTOR: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offs, tl.load(x_ptr + offs, offs < n) * FACTOR + ADD, offs < n)


def affine(x):
    n, y = x.numel(), torch.empty_like(x)
    grid = (triton.cdiv(n, 1024),)
    doubled = torch.empty_like(x)
    _step[grid](x, doubled, n, 2.0, 0.0, BLOCK=1024)
    _step[grid](doubled, y, n, 1.0, 1.0, BLOCK=1024)
    return y
