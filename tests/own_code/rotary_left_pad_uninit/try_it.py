import torch
from ops import rotary

torch.manual_seed(0)
dev = "cuda" if torch.cuda.is_available() else "cpu"
D = 16
offsets = [0, 4, 9]
x = torch.randn(len(offsets), 8, D, device=dev)
angle = torch.arange(32, device=dev)[:, None] * 10000 ** (-torch.arange(0, D, 2, device=dev) / D)
out = rotary(x, angle.cos(), angle.sin(), torch.tensor(offsets, device=dev))
