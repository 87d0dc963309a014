"""A linear layer and its GELU, in float16."""

import torch

BENCH = [{"m": 8192, "n": 4096, "k": 1024}]
CHECK = [
    {"m": 1, "n": 3, "k": 5},
    {"m": 33, "n": 65, "k": 47},
    {"m": 70, "n": 19, "k": 130},
    {"m": 13, "n": 21, "k": 1029},
]


def reference(a, b, bias):
    return torch.nn.functional.gelu(a @ b + bias)


def make_inputs(m, n, k):
    return tuple(torch.randn(shape, dtype=torch.float16) for shape in ((m, k), (k, n), (n,)))
