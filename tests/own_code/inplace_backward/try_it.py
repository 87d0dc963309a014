import ops
import torch

torch.manual_seed(0)
x = torch.randn(12, 80, device="cuda", requires_grad=True)
ops.Gate.apply(x).backward(torch.randn(12, 80, device="cuda"))
