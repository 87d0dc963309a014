import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, W, OUT, rows, d, BT: tl.constexpr, BD: tl.constexpr):
    r = tl.program_id(0) * BT + tl.arange(0, BT)
    c = tl.arange(0, BD)
    live = (r < rows)[:, None] & (c < d)[None, :]
    x = tl.load(X + r[:, None] * d + c[None, :], mask=live, other=0.0)
    w = tl.load(W + r)
    tl.store(OUT + r[:, None] * d + c[None, :], x * w[:, None], mask=live)


def weighted(x, w):
    rows, d = x.shape
    out = torch.empty_like(x)
    _k[(triton.cdiv(rows, 64),)](x, w, out, rows, d, BT=64, BD=triton.next_power_of_2(d))
    return out
