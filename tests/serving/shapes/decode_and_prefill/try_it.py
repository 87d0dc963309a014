import ops
import torch

ops.project(torch.randn(40, 192, device="cuda").half(), torch.randn(192, 320, device="cuda").half())
