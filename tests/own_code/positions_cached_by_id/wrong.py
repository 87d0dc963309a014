import torch
import triton
import triton.language as tl

_cache = {}


def _positions(cu_seqlens, T):
    """Every layer passes the same cu_seqlens, so work the positions out once."""
    key = (id(cu_seqlens), cu_seqlens._version, len(cu_seqlens), T, cu_seqlens.device)
    if key not in _cache:
        cu = cu_seqlens.long()
        assert cu[0] == 0
        assert cu[-1] == T
        assert (cu.diff() >= 0).all()
        _cache[key] = torch.arange(T, device=cu.device) - cu[:-1].repeat_interleave(cu.diff())
    return _cache[key]


@triton.jit
def _k(X, P, POS, OUT, C, BLOCK: tl.constexpr):
    t = tl.program_id(0).to(tl.int64)
    c = tl.arange(0, BLOCK)
    y = tl.load(X + t * C + c, mask=c < C) + tl.load(P + tl.load(POS + t) * C + c, mask=c < C)
    tl.store(OUT + t * C + c, y, mask=c < C)


@torch.no_grad()
def add_positions(x, table, cu_seqlens):
    """x: [T, C], packed sequences. Adds table[p] to the token at position p of its sequence."""
    T, C = x.shape
    assert x.dtype == table.dtype == torch.float32
    assert table.shape[1:] == (C,)
    assert 0 < C <= 8192
    out = x.new_empty(T, C)
    _k[(T,)](
        x.contiguous(),
        table.contiguous(),
        _positions(cu_seqlens, T),
        out,
        C,
        BLOCK=triton.next_power_of_2(C),
    )
    return out
