import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, C, S, OFF, Y, total, T, HALF, P, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    m = i < total
    tok, d = i // HALF, i % HALF
    pos = tok % T + tl.load(OFF + tok // T, m, 0)
    ok = m & (pos >= 0) & (pos < P)
    c = tl.load(C + pos * HALF + d, ok, 0.0).to(tl.float32)
    s = tl.load(S + pos * HALF + d, ok, 0.0).to(tl.float32)
    a = tl.load(X + 2 * i, ok, 0.0).to(tl.float32)
    b = tl.load(X + 2 * i + 1, ok, 0.0).to(tl.float32)
    tl.store(Y + 2 * i, a * c - b * s, ok)
    tl.store(Y + 2 * i + 1, b * c + a * s, ok)


def rotary(x, cos, sin, offsets):
    x, cos, sin, offsets = (t.contiguous() for t in (x, cos, sin, offsets))
    y = torch.empty_like(x)
    n = x.numel() // 2
    _k[(triton.cdiv(n, 512),)](
        x, cos, sin, offsets, y, n, x.shape[1], x.shape[2] // 2, len(cos), 512
    )
    return y
