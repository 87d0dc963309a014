"""Matrix product in float16."""

import torch

BENCH = [{"m": 4096, "n": 4096, "k": 4096}]
CHECK = [
    {"m": 1, "n": 3, "k": 5},
    {"m": 133, "n": 37, "k": 45},
    {"m": 19, "n": 261, "k": 27},
    {"m": 13, "n": 21, "k": 1031},
]


def reference(a, b):
    return a @ b


def make_inputs(m, n, k):
    return torch.randn(m, k, dtype=torch.float16), torch.randn(k, n, dtype=torch.float16)
