import torch
import triton
import triton.language as tl


@triton.jit
def _topk(P, OUT, V, k, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * V
    i = tl.arange(0, BLOCK)
    p = tl.load(P + base + i, mask=i < V, other=-1.0).to(tl.float32)
    keep = i < 0
    for _ in range(k):
        left = tl.where(keep, -1.0, p)
        first = tl.min(tl.where(left == tl.max(left), i, BLOCK))
        keep = keep | (i == first)
    p = tl.where(keep, p, 0.0)
    tl.store(OUT + base + i, p / tl.sum(p), mask=i < V)


def top_k_renorm(probs, k):
    """Keep exactly k entries of each row of probabilities (lower index first) and renormalise."""
    probs = probs.contiguous()
    B, V = probs.shape
    assert 1 <= k <= V
    out = torch.empty_like(probs)
    _topk[(B,)](probs, out, V, k, BLOCK=triton.next_power_of_2(V))
    return out
