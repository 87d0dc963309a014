import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@torch.no_grad()
def top_scores(scores, k):
    """The k largest router scores of each token, largest first."""
    assert scores.dim() == 2
    assert scores.dtype in FLOATS
    assert 1 <= k <= scores.shape[1] <= 1024
    return scores.topk(k, dim=1).values
