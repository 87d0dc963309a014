import ops
import torch

torch.manual_seed(0)
ops.look_ahead(torch.randn(20, 96, device="cuda"))
