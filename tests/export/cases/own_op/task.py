import torch

reference = "original.py"
LIBRARY_CALLS = True
BENCH = CHECK = [{}]


def make_inputs():
    return {"function": "square", "args": {"x": torch.randn(5)}}
