import torch

reference = "original.py"
BENCH = [{"n": 64, "inplace": 0}]
CHECK = [{"n": 5, "inplace": 1}, {"n": 5, "inplace": 0}, {"n": 5, "inplace": None}]


def make_inputs(n, inplace):
    if inplace is None:
        return {"function": "Jitter.apply", "args": {"x": torch.randn(n)}, "seed": 0}
    return {"function": "halve", "args": {"x": torch.randn(n), "inplace": inplace}}
