import torch

reference = "original.py"
BENCH = CHECK = [{"function": "Square.apply"}]


def make_inputs(function):
    return {"function": function, "args": {"x": torch.randn(5)}}
