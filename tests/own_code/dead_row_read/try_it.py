import ops
import torch

torch.manual_seed(0)
ops.weighted(torch.randn(128, 48, device="cuda"), torch.randn(128, device="cuda"))
