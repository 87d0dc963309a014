import torch

BENCH = [{"rows": 4096, "cols": 2048}]
CHECK = [{"rows": 2, "cols": 70}]


def reference(x):
    return x.roll(2, 1)


def make_inputs(rows, cols):
    return (torch.randn(rows, cols),)
