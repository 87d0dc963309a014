import torch

BENCH = [{"n": 2**25}]
CHECK = [{"n": 5}, {"n": 1500}]


def reference(y, x):
    y.add_(x, alpha=3)


def make_inputs(n):
    return torch.randn(n), torch.randn(n)
