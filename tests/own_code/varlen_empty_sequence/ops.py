import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, CU, OUT, D, BD: tl.constexpr):
    lo, hi = tl.load(CU + tl.program_id(0)), tl.load(CU + tl.program_id(0) + 1)
    d = tl.arange(0, BD)
    acc = tl.zeros([BD], tl.float32)
    for i in range(hi - lo):
        p = (lo + i).to(tl.int64) * D + d
        acc = tl.where(i % 16 == 0, 0.0, acc) + tl.load(X + p, d < D, 0.0).to(tl.float32)
        tl.store(OUT + p, acc, d < D)


def chunk_local_cumsum(g, cu_seqlens):
    """Cumulative sum of gates g [tokens, D] within 16-token chunks of each packed sequence."""
    g, cu = g.contiguous(), cu_seqlens.contiguous()
    assert g.dim() == 2
    assert cu.dim() == 1
    assert cu[0] == 0
    assert cu[-1] <= len(g)
    assert (cu.diff() >= 0).all()
    out = torch.zeros_like(g, dtype=torch.float32)
    _k[(len(cu) - 1,)](g, cu, out, g.shape[1], triton.next_power_of_2(g.shape[1]))
    return out
