"""Sums each token's expert outputs, weighted by the router. `slots` is a permutation."""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
DOMAIN = {"slots": "fixed"}
BENCH = [{"tokens": 8192, "top": 8, "width": 2048}]
CHECK = [
    {"tokens": 1, "top": 2, "width": 5},
    {"tokens": 19, "top": 3, "width": 129},
    {"tokens": 3, "top": 8, "width": 2500},
]


def reference(y, slots, p):
    return (y[slots] * p[..., None]).sum(1)


def make_inputs(tokens, top, width):
    y = torch.randn(tokens * top, width, dtype=torch.bfloat16)
    slots = torch.randperm(tokens * top).view(tokens, top)
    return y, slots, torch.randn(tokens, top).softmax(-1).to(torch.bfloat16)
