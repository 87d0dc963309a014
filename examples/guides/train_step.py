import torch
from gate import gate

a = torch.randn(2048, 4096, device="cuda", requires_grad=True)
b = torch.randn(2048, 4096, device="cuda", requires_grad=True)
gate(a, b).square().mean().backward()
