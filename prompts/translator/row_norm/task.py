"""The Euclidean norm of each row."""

import torch

BENCH = [{"rows": 8192, "cols": 8192}]
CHECK = [{"rows": 1, "cols": 7}, {"rows": 5, "cols": 336}, {"rows": 9, "cols": 2501}]


def reference(x):
    return x.float().square().sum(-1).sqrt().to(x.dtype)


def make_inputs(rows, cols):
    return (torch.randn(rows, cols, dtype=torch.float16),)
