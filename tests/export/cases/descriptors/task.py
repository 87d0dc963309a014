import torch

BENCH = [{"rows": 4096}]
CHECK = [{"rows": 16}, {"rows": 40}]


def reference(x):
    return x * 2


def make_inputs(rows):
    return (torch.randn(rows, 16),)
