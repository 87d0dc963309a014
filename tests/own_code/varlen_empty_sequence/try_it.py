import torch
from ops import chunk_local_cumsum

torch.manual_seed(0)
dev = "cuda" if torch.cuda.is_available() else "cpu"
D = 8
offsets = [0, 20, 27, 60]
g = torch.randn(offsets[-1], D, device=dev)
out = chunk_local_cumsum(g, torch.tensor(offsets, device=dev, dtype=torch.int32))
