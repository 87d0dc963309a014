import ops
import torch

torch.manual_seed(0)
k, cache = torch.randn(10, 48, device="cuda"), torch.zeros(64, 48, device="cuda")
slots = torch.randperm(64, device="cuda")[:10]
ops.write_cache(k, cache, slots, 0.5)
padded = slots.clone()
padded[-3:] = -1
ops.write_cache(k, torch.zeros(64, 48, device="cuda"), padded, 0.5)
