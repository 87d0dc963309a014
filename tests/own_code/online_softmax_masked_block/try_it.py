import torch
from ops import softmax

torch.manual_seed(0)
logits = torch.randn(4, 500, device="cuda")
logits[:, :3] = -float("inf")  # never sample the special tokens
softmax(logits, temperature=0.7)
