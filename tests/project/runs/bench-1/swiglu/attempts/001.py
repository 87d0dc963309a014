"""SwiGLU: one block of elements a program, computed in float32."""

import torch
import triton
import triton.language as tl


@triton.jit
def swiglu_kernel(a_ptr, b_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < n
    a = tl.load(a_ptr + offs, mask=mask).to(tl.float32)
    b = tl.load(b_ptr + offs, mask=mask).to(tl.float32)
    tl.store(y_ptr + offs, a * tl.sigmoid(a) * b, mask=mask)


def run(a, b):
    a, b = a.contiguous(), b.contiguous()
    n = a.numel()
    y = torch.empty_like(a)
    block = 4096
    swiglu_kernel[(triton.cdiv(n, block),)](a, b, y, n, BLOCK=block)
    return y
