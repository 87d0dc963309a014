import torch
from ops import add_positions

torch.manual_seed(0)
D = "cuda" if torch.cuda.is_available() else "cpu"
x, table = torch.randn(24, 16, device=D), torch.randn(32, 16, device=D)
cu_seqlens = torch.tensor([0, 7, 18, 24], device=D)
for _layer in range(2):
    x = add_positions(x, table, cu_seqlens)
