import torch
import triton
import triton.language as tl


@triton.jit
def pick(chances_ptr, labels_ptr, out_ptr, rows, cols, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    labels = tl.load(labels_ptr + offs, mask=offs < rows, other=0)
    chance = tl.load(chances_ptr + offs * cols + labels, mask=offs < rows, other=1.0)
    tl.store(out_ptr + offs, -tl.log(chance), mask=offs < rows)


def run(chances, labels):
    rows, cols = chances.shape
    out = torch.empty(rows, dtype=chances.dtype, device=chances.device)
    pick[(triton.cdiv(rows, 128),)](chances, labels, out, rows, cols, BLOCK=128)
    return out
