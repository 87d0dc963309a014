import ops
import torch

torch.manual_seed(0)
ops.batch_norm(
    torch.randn(24, 10, device="cuda"),
    torch.zeros(10, device="cuda"),
    torch.ones(10, device="cuda"),
)
