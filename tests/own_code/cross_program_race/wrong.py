import torch
import triton
import triton.language as tl


@triton.jit
def _act(X, H, d, BLOCK: tl.constexpr):
    t = tl.program_id(0)
    c = tl.arange(0, BLOCK)
    x = tl.load(X + t * d + c, mask=c < d, other=0.0)
    tl.store(H + t * d + c, x * tl.sigmoid(x), mask=c < d)


@triton.jit
def _taps(H, OUT, rows, d, BLOCK: tl.constexpr):
    t = tl.program_id(0)
    c = tl.arange(0, BLOCK)
    a = tl.load(H + t * d + c, mask=c < d, other=0.0)
    b = tl.load(H + (t + 1) * d + c, mask=(c < d) & (t + 1 + 0 * c < rows), other=0.0)
    tl.store(OUT + t * d + c, 0.75 * a + 0.25 * b, mask=c < d)


def look_ahead(x):
    rows, d = x.shape
    h = torch.empty_like(x)
    out = h
    _act[(rows,)](x, h, d, BLOCK=triton.next_power_of_2(d))
    _taps[(rows,)](h, out, rows, d, BLOCK=triton.next_power_of_2(d))
    return out
