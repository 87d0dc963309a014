import torch
from ops import attend

torch.manual_seed(0)
D = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = (torch.randn(20, 16, device=D) for _ in range(3))
attend(q, k, v)
