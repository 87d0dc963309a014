"""Layer normalisation over the last axis, with weight and bias, in float16."""

import torch

BENCH = [{"rows": 16384, "cols": 4096}]
CHECK = [
    {"rows": 1, "cols": 5},
    {"rows": 7, "cols": 129},
    {"rows": 3, "cols": 2500},
    {"rows": 2, "cols": 4501},
]


def reference(x, weight, bias):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps=1e-5)


def make_inputs(rows, cols):
    return tuple(torch.randn(shape, dtype=torch.float16) for shape in ((rows, cols), cols, cols))
