import torch
import triton
import triton.language as tl


@triton.jit
def _bucket(X, E, OUT, n, ne, steps, RIGHT: tl.constexpr, B: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    x = tl.load(X + i, mask=i < n, other=0)
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    lo = tl.zeros([B], tl.int32)
    hi = lo + ne
    for _ in range(steps):
        live = lo < hi
        mid = (lo + hi) // 2
        e = tl.load(E + mid, mask=live, other=0).to(x.dtype)
        up = (x >= e) if RIGHT else (x > e)
        lo = tl.where(live & up, mid + 1, lo)
        hi = tl.where(live & ~up, mid, hi)
    tl.store(OUT + i, lo, mask=i < n)


def bucketize(x, edges, right=False):
    """torch.bucketize for a feature column."""
    assert edges.dim() == 1
    assert edges.dtype == x.dtype
    assert bool((edges == edges).all())
    assert bool((edges[1:] >= edges[:-1]).all()), "edges must be sorted"
    out = torch.empty(x.shape, device=x.device, dtype=torch.int64)
    n, ne = x.numel(), edges.numel()
    _bucket[(triton.cdiv(n, 256),)](
        x.contiguous(), edges.contiguous(), out, n, ne, ne.bit_length(), bool(right), 256
    )
    return out
