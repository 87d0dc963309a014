import triton
import triton.language as tl


@triton.jit
def _softmax(X, Y, V, temp, B: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * V
    m = -float("inf")
    z = 0.0
    for c0 in range(0, V, B):
        c = c0 + tl.arange(0, B)
        x = tl.load(X + row + c, mask=c < V, other=-float("inf")).to(tl.float32)
        m2 = tl.maximum(m, tl.max(x, 0))
        z = z * tl.exp((m - m2) / temp) + tl.sum(tl.exp((x - m2) / temp), 0)
        m = m2
    for c0 in range(0, V, B):
        c = c0 + tl.arange(0, B)
        x = tl.load(X + row + c, mask=c < V, other=0.0).to(tl.float32)
        tl.store(Y + row + c, tl.exp((x - m) / temp) / z, mask=c < V)


def softmax(logits, temperature=1.0):
    """Sampling probabilities for [batch, vocab] logits, which may have been filtered."""
    M, V = logits.shape
    assert temperature > 0
    out = logits.new_empty(M, V)
    _softmax[(M,)](logits.contiguous(), out, V, float(temperature), 128)
    return out
