import torch

reference = "original.py"
BENCH = CHECK = [{"n": 20}]


def make_inputs(n):
    return {"function": "clamp_", "args": {"limit": torch.rand(1) + 10, "x": torch.rand(n)}}
