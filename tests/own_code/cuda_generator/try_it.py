import ops
import torch

g = torch.Generator(device="cuda").manual_seed(1)
ops.scale_rows(
    torch.randn(24, 96, device="cuda", generator=g), torch.randn(96, device="cuda", generator=g)
)
