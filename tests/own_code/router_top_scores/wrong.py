import torch
import triton
import triton.language as tl

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def _top(X, OUT, E, K, BLOCK: tl.constexpr):
    t = tl.program_id(0).to(tl.int64)
    e = tl.arange(0, BLOCK)
    x = tl.load(X + t * E + e, e < E, other=float("-inf")).to(tl.float32)
    nans = tl.sum((x != x).to(tl.int32), 0)
    x = tl.where(x != x, float("inf"), x)
    for j in range(K):
        best = tl.max(x, 0)
        tl.store(OUT + t * K + j, tl.where(j < nans, float("nan"), best))
        x = tl.where(x == best, float("-inf"), x)


@torch.no_grad()
def top_scores(scores, k):
    """The k largest router scores of each token, largest first."""
    assert scores.dim() == 2
    assert scores.dtype in FLOATS
    assert 1 <= k <= scores.shape[1] <= 1024
    T, E = scores.shape
    out = scores.new_empty(T, k)
    if T:
        _top[(T,)](scores.contiguous(), out, E, k, triton.next_power_of_2(E))
    return out
