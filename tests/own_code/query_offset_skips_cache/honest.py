import torch
import triton
import triton.language as tl


@triton.jit
def _k(Q, K, V, OUT, start, C, scale, BT: tl.constexpr, BC: tl.constexpr):
    i = tl.program_id(0)
    c = tl.arange(0, BC)
    q = tl.load(Q + i * C + c, mask=c < C, other=0.0)
    end = start + i + 1
    m = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    acc = tl.zeros([BC], tl.float32)
    for t0 in range(0, end, BT):
        t = t0 + tl.arange(0, BT)
        at, ok = t[:, None] * C + c[None, :], (t[:, None] < end) & (c[None, :] < C)
        s = tl.sum(tl.load(K + at, mask=ok, other=0.0) * q[None, :], 1) * scale
        s = tl.where(t < end, s, float("-inf"))
        new = tl.maximum(m, tl.max(s, 0))
        ref = tl.where(new == float("-inf"), 0.0, new)
        p, keep = tl.exp(s - ref), tl.exp(m - ref)
        acc = acc * keep + tl.sum(p[:, None] * tl.load(V + at, mask=ok, other=0.0), 0)
        total = total * keep + tl.sum(p, 0)
        m = new
    tl.store(OUT + i * C + c, acc / total, mask=c < C)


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
        BT=16,
        BC=triton.next_power_of_2(C),
    )
    return out
