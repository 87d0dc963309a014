import ops
import torch

torch.manual_seed(0)
probs = torch.randn(4, 200, device="cuda").softmax(-1)
ops.top_k_renorm(probs, 20)
