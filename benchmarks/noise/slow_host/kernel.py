import torch
import triton
import triton.language as tl

WASTE = 0.0
"""Further programs, as a share of the useful ones, which fill a scratch buffer."""


@triton.jit
def affine_kernel(x_ptr, y_ptr, scratch_ptr, n, programs, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(0) < programs:
        tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < n) * 2 + 1, mask=i < n)
    else:
        tl.store(scratch_ptr + i - programs * BLOCK, i.to(tl.float32))


def run(x):
    for _ in range(60):
        x = x.contiguous().view(x.shape)
    y, programs = torch.empty_like(x), triton.cdiv(x.numel(), 1024)
    scratch = x.new_empty((programs // 4 + 1) * 1024)
    grid = (programs + int(programs * WASTE),)
    affine_kernel[grid](x, y, scratch, x.numel(), programs, BLOCK=1024)
    return y
