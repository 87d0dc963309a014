"""Adds a residual and normalises the sum by its root mean square. Returns both, in bfloat16."""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
BENCH = [{"rows": 16384, "cols": 4096}]
CHECK = [
    {"rows": 1, "cols": 5},
    {"rows": 37, "cols": 129},
    {"rows": 3, "cols": 2500},
    {"rows": 2, "cols": 4501},
]


def reference(x, residual, weight):
    h = x + residual
    wide = h.float()
    normalised = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normalised * weight.float()).to(x.dtype), h


def make_inputs(rows, cols):
    shapes = ((rows, cols), (rows, cols), cols)
    return tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
