import torch
from ops import top_scores

dev = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
out = top_scores(torch.randn(5, 16, device=dev), 4)
print(out)
