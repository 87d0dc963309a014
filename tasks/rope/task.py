"""Rotary position embedding of the two halves of each head, in float16."""

import torch

BENCH = [{"batch": 4, "heads": 32, "length": 4096, "dim": 128}]
CHECK = [
    {"batch": 1, "heads": 1, "length": 3, "dim": 64},
    {"batch": 2, "heads": 3, "length": 5, "dim": 128},
    {"batch": 1, "heads": 2, "length": 19, "dim": 128},
]


def reference(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def make_inputs(batch, heads, length, dim):
    shapes = ((batch, heads, length, dim), (length, dim // 2), (length, dim // 2))
    return tuple(torch.randn(shape, dtype=torch.float16) for shape in shapes)
