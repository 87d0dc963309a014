import torch
import triton
import triton.language as tl


@triton.heuristics({"EVEN": lambda named: named["n"] % 256 == 0})
@triton.autotune(
    [triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256}, num_warps=2)],
    key=["n"],
    restore_value=["y_ptr"],
)
@triton.jit
def axpy(y_ptr, x_ptr, half_ptr, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else offs < n
    x = tl.load(x_ptr + offs, mask)
    tl.store(y_ptr + offs, tl.load(y_ptr + offs, mask) + 3 * x, mask)
    tl.store(half_ptr + offs, x / 2, mask)


def run(y, x):
    half, n = torch.empty_like(x), y.numel()
    axpy[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](y, x, half, n)
    return y, half
