import ops
import torch

torch.manual_seed(0)
x = torch.randn(32, 1000, device="cuda", dtype=torch.bfloat16)
x[5] = 0
ops.quantize(x)
