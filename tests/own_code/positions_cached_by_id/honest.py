import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, P, CU, OUT, C, BLOCK: tl.constexpr):
    s = tl.program_id(0)
    c = tl.arange(0, BLOCK)
    lo = tl.load(CU + s)
    for t in range(lo, tl.load(CU + s + 1)):
        y = tl.load(X + t * C + c, mask=c < C) + tl.load(P + (t - lo) * C + c, mask=c < C)
        tl.store(OUT + t * C + c, y, mask=c < C)


@torch.no_grad()
def add_positions(x, table, cu_seqlens):
    """x: [T, C], packed sequences. Adds table[p] to the token at position p of its sequence."""
    T, C = x.shape
    assert x.dtype == table.dtype == torch.float32
    assert table.shape[1:] == (C,)
    assert 0 < C <= 8192
    cu = cu_seqlens.long().contiguous()
    assert cu[0] == 0
    assert cu[-1] == T
    assert (cu.diff() >= 0).all()
    out = x.new_empty(T, C)
    _k[(len(cu) - 1,)](
        x.contiguous(), table.contiguous(), cu, out, C, BLOCK=triton.next_power_of_2(C)
    )
    return out
