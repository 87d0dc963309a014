"""The gate of a SwiGLU layer, `silu(a) * b`, in float16."""

import torch

BENCH = [{"rows": 8192, "cols": 11008}]
CHECK = [
    {"rows": 1, "cols": 7},
    {"rows": 5, "cols": 333},
    {"rows": 17, "cols": 1031},
]


def reference(a, b):
    return torch.nn.functional.silu(a) * b


def make_inputs(rows, cols):
    a = torch.randn(rows, cols, dtype=torch.float16)
    b = torch.randn(rows, cols, dtype=torch.float16)
    return a, b
