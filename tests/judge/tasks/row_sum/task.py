import torch

BENCH = [{"rows": 4096, "cols": 8192}]
CHECK = [{"rows": 1, "cols": 9}, {"rows": 3, "cols": 700}]


def reference(x):
    return x.sum(1)


def make_inputs(rows, cols):
    return (torch.randn(rows, cols),)
