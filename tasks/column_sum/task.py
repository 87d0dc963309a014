"""The sum of each column of a float32 matrix."""

import torch

BENCH = [{"rows": 16384, "cols": 4096}]
CHECK = [
    {"rows": 1, "cols": 5},
    {"rows": 33, "cols": 129},
    {"rows": 7, "cols": 601},
    {"rows": 1100, "cols": 19},
]


def reference(x):
    return x.sum(0)


def make_inputs(rows, cols):
    return (torch.randn(rows, cols),)
