"""Softmax over the last axis, in float16."""

import torch

BENCH = [{"rows": 8192, "cols": 8192}]
CHECK = [
    {"rows": 1, "cols": 5},
    {"rows": 7, "cols": 129},
    {"rows": 3, "cols": 2500},
    {"rows": 2, "cols": 9001},
]


def reference(x):
    return torch.softmax(x, dim=-1)


def make_inputs(rows, cols):
    return (torch.randn(rows, cols, dtype=torch.float16),)
