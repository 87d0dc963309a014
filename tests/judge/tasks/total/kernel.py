import torch
import triton
import triton.language as tl


@triton.jit
def partial_sums(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + offs, mask=offs < n, other=0.0), 0))


def run(x):
    parts = torch.empty(triton.cdiv(x.numel(), 4096), dtype=x.dtype, device=x.device)
    partial_sums[tuple(parts.shape)](x, parts, x.numel(), BLOCK=4096)
    return parts.sum()
