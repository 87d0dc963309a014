import ops
import torch

ops.double(torch.randn(24, 300, device="cuda"))
