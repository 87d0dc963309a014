import ops
import torch

for batch, heads, steps, width in [
    (1, 4, 200, 48),
    (2, 6, 250, 64),
    (3, 8, 256, 96),
    (2, 5, 240, 128),
]:
    x = torch.randn(batch, heads, steps, width, device="cuda", dtype=torch.float16)
    ops.weighted_sum(x, torch.rand(heads, device="cuda") * 0.02)
