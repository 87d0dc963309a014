import torch
import triton
import triton.language as tl


@triton.jit
def _k(Q, K, V, OUT, start, C, scale, BT: tl.constexpr, BC: tl.constexpr):
    i = tl.program_id(0)
    c = tl.arange(0, BC)
    q = tl.load(Q + i * C + c, mask=c < C, other=0.0)
    t = tl.arange(0, BT)
    seen = t <= start + i
    at, ok = t[:, None] * C + c[None, :], seen[:, None] & (c[None, :] < C)
    s = tl.sum(tl.load(K + at, mask=ok, other=0.0) * q[None, :], 1) * scale
    s = tl.where(seen, s, float("-inf"))
    p = tl.exp(s - tl.max(s, 0))
    o = tl.sum(p[:, None] * tl.load(V + at, mask=ok, other=0.0), 0) / tl.sum(p, 0)
    tl.store(OUT + i * C + c, o, mask=c < C)


def attend(q, k, v, start=0):
    """Causal attention of one head. Query i is at position start + i and sees keys 0..start + i."""
    (Tq, C), Tk = q.shape, len(k)
    assert k.shape == v.shape == (Tk, C)
    assert 0 <= start <= Tk - Tq
    assert 0 < C <= 256
    assert q.dtype == k.dtype == v.dtype == torch.float32
    out = q.new_empty(Tq, C)
    _k[(Tq,)](
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        out,
        start,
        C,
        C**-0.5,
        BT=triton.next_power_of_2(Tk),
        BC=triton.next_power_of_2(C),
    )
    return out
