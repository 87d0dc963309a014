import torch
import triton
import triton.language as tl


@triton.jit
def partial_sums(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row, part = tl.program_id(0), tl.program_id(1)
    offs = part * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x_ptr + row * cols + offs, mask=offs < cols, other=0.0), 0)
    tl.store(out_ptr + row * tl.num_programs(1) + part, total)


def run(x):
    rows, cols = x.shape
    parts = torch.empty((rows, triton.cdiv(cols, 512)), dtype=x.dtype, device=x.device)
    partial_sums[tuple(parts.shape)](x, parts, cols, BLOCK=512)
    return parts.sum(1)
