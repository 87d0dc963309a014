import torch
import triton
import triton.language as tl


@triton.jit
def relu_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    first = tl.program_id(0) * BLOCK * STEPS
    x_block = tl.make_block_ptr(x_ptr, (n,), (1,), (first,), (BLOCK,), (0,))
    y_block = tl.make_block_ptr(y_ptr, (n,), (1,), (first,), (BLOCK,), (0,))
    for _ in range(STEPS):
        x = tl.load(x_block, boundary_check=(0,), padding_option="zero")
        tl.store(y_block, tl.where(x < 0, 0, x).to(x.dtype), boundary_check=(0,))
        x_block, y_block = tl.advance(x_block, (BLOCK,)), tl.advance(y_block, (BLOCK,))


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    relu_kernel[(triton.cdiv(x.numel(), 8192),)](x, y, x.numel(), BLOCK=1024, STEPS=8)
    return y
