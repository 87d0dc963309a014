import torch

BENCH = [{"rows": 4096, "cols": 4096}]
CHECK = [{"rows": 1, "cols": 4001}]


def reference(x):
    return x.cumsum(1), x.amax(1)


def make_inputs(rows, cols):
    return (torch.randn(rows, cols),)
