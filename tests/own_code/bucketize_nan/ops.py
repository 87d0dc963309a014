import torch
import triton
import triton.language as tl


@triton.jit
def _bucket(X, E, OUT, n, ne, RIGHT: tl.constexpr, B: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    x = tl.load(X + i, mask=i < n, other=0)
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    k = tl.zeros([B], tl.int32) + ne
    for j in range(ne):
        e = tl.load(E + j).to(x.dtype)
        if RIGHT:
            k -= (e > x).to(tl.int32)
        else:
            k -= (e >= x).to(tl.int32)
    tl.store(OUT + i, k, mask=i < n)


def bucketize(x, edges, right=False):
    """torch.bucketize for a feature column."""
    assert edges.dim() == 1
    assert edges.dtype == x.dtype
    assert bool((edges == edges).all())
    assert bool((edges[1:] >= edges[:-1]).all()), "edges must be sorted"
    out = torch.empty(x.shape, device=x.device, dtype=torch.int64)
    n, ne = x.numel(), edges.numel()
    _bucket[(triton.cdiv(n, 256),)](
        x.contiguous(), edges.contiguous(), out, n, ne, bool(right), 256
    )
    return out
