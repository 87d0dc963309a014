import torch
import triton
import triton.language as tl


@triton.jit
def _topk(P, OUT, V, k, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * V
    i = tl.arange(0, BLOCK)
    p = tl.load(P + base + i, mask=i < V, other=-1.0).to(tl.float32)
    # find the k-th largest by bisection on the bits: the cost does not grow with k
    key = tl.where(p == 0, 0, p.to(tl.int32, bitcast=True))
    pivot = tl.zeros((), tl.int32)
    for bit in range(31):
        trial = pivot | (1 << (30 - bit))
        pivot = tl.where(tl.sum((key >= trial).to(tl.int32)) >= k, trial, pivot)
    room = k - tl.sum((key > pivot).to(tl.int32))
    keep = (key > pivot) | ((key == pivot) & (tl.cumsum((key == pivot).to(tl.int32), 0) <= room))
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
