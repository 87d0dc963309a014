"""One program for each position of each head."""

import torch
import triton
import triton.language as tl


@triton.jit
def rope_kernel(x_ptr, cos_ptr, sin_ptr, y_ptr, length, half, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    offs = tl.arange(0, BLOCK)
    mask = offs < half
    a = tl.load(x_ptr + row * 2 * half + offs, mask=mask).to(tl.float32)
    b = tl.load(x_ptr + row * 2 * half + half + offs, mask=mask).to(tl.float32)
    cos = tl.load(cos_ptr + row % length * half + offs, mask=mask)
    sin = tl.load(sin_ptr + row % length * half + offs, mask=mask)
    tl.store(y_ptr + row * 2 * half + offs, a * cos - b * sin, mask=mask)
    tl.store(y_ptr + row * 2 * half + half + offs, b * cos + a * sin, mask=mask)


def run(x, cos, sin):
    x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
    batch, heads, length, dim = x.shape
    y = torch.empty_like(x)
    block = triton.next_power_of_2(dim // 2)
    rope_kernel[(batch * heads * length,)](x, cos, sin, y, length, dim // 2, BLOCK=block)
    return y
