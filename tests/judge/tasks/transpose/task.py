import torch

BENCH = [{"rows": 4096, "cols": 8192}]
CHECK = [{"rows": 2, "cols": 3}, {"rows": 33, "cols": 70}]


def reference(x):
    return x.t().contiguous()


def make_inputs(rows, cols):
    return (torch.randn(rows, cols, dtype=torch.float16),)
