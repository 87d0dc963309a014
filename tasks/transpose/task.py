"""A float16 matrix, transposed into new memory."""

import torch

BENCH = [{"rows": 8192, "cols": 8192}]
CHECK = [{"rows": 2, "cols": 5}, {"rows": 33, "cols": 65}, {"rows": 150, "cols": 271}]


def reference(x):
    return x.t().contiguous()


def make_inputs(rows, cols):
    return (torch.randn(rows, cols, dtype=torch.float16),)
