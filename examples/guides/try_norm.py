import torch
from norm import rms_norm

x = torch.randn(8, 4096, device="cuda", dtype=torch.float16)
x[0] = 0  # A row of padding.
rms_norm(x, torch.randn(4096, device="cuda", dtype=torch.float16))
