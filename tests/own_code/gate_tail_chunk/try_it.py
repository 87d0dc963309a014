import torch
from ops import gate_correction

torch.manual_seed(0)
dev = "cuda" if torch.cuda.is_available() else "cpu"
T = 48
D = 16
dtype = torch.float32
o, r, k, v, g = (torch.randn(T, D, device=dev, dtype=dtype) for _ in range(5))
out = gate_correction(o, r, k, v, g)
