import torch

BENCH = [{"n": 2**24}]
CHECK = [{"n": 9}, {"n": 5000}]


def reference(x):
    return x.sum()


def make_inputs(n):
    return (torch.randn(n),)
