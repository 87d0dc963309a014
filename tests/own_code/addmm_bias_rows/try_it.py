import ops
import torch

torch.manual_seed(0)
x, w = torch.randn(20, 48, device="cuda"), torch.randn(48, 40, device="cuda")
ops.addmm(torch.randn(40, device="cuda"), x, w)
