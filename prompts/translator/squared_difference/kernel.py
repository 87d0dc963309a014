import torch
import triton
import triton.language as tl


@triton.jit
def squared_difference(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(a_ptr + offs, mask=offs < n).to(tl.float32)
    b = tl.load(b_ptr + offs, mask=offs < n).to(tl.float32)
    tl.store(out_ptr + offs, (a - b) * (a - b), mask=offs < n)


def run(a, b):
    a, b = a.contiguous(), b.contiguous()
    out = torch.empty_like(a)
    squared_difference[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel(), BLOCK=1024)
    return out
