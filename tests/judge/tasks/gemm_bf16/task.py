import torch

BENCH = [{"m": 2048, "n": 2048, "k": 2048}]
CHECK = [{"m": 3, "n": 5, "k": 7}, {"m": 33, "n": 47, "k": 100}]


def reference(a, b):
    return torch.tanh(a @ b * 0.125)


def make_inputs(m, n, k):
    return torch.randn(m, k, dtype=torch.bfloat16), torch.randn(k, n, dtype=torch.bfloat16)
