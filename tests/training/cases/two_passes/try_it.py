import ops
import torch

x = torch.randn(24, 200, device="cuda", requires_grad=True)
ops.Cube.apply(x).square().sum().backward()
