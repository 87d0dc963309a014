import ops
import torch

ops.smooth(torch.randn(24, 1536, device="cuda"), torch.randn(24, 1536, device="cuda"))
