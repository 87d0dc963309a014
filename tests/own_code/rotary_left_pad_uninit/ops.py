import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, C, S, OFF, Y, T, HALF, P, BD: tl.constexpr):
    tok = tl.program_id(0).to(tl.int64)
    pos = tok % T + tl.load(OFF + tok // T)
    if (pos >= 0) & (pos < P):
        d = tl.arange(0, BD)
        m = d < HALF
        c = tl.load(C + pos * HALF + d, m, 0.0).to(tl.float32)
        s = tl.load(S + pos * HALF + d, m, 0.0).to(tl.float32)
        p = (tok * HALF + d) * 2
        a = tl.load(X + p, m, 0.0).to(tl.float32)
        b = tl.load(X + p + 1, m, 0.0).to(tl.float32)
        tl.store(Y + p, a * c - b * s, m)
        tl.store(Y + p + 1, b * c + a * s, m)


def rotary(x, cos, sin, offsets):
    """Interleaved rotary on x [B, T, D] at positions offsets[b] + t. cos, sin [P, D/2].
    Tokens outside the table (left padding has a negative offset) come out as zero."""
    B, T, D = x.shape
    assert D % 2 == 0
    assert cos.shape == sin.shape == (len(cos), D // 2)
    assert offsets.shape == (B,)
    x, cos, sin, offsets = (t.contiguous() for t in (x, cos, sin, offsets))
    y = torch.zeros_like(x)
    _k[(B * T,)](x, cos, sin, offsets, y, T, D // 2, len(cos), triton.next_power_of_2(D // 2))
    return y
