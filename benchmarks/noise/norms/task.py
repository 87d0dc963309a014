"""Ten launches: three rounds of a fill, a copy and a kernel with atomics, and a last kernel."""

import torch

BENCH = [{"n": 400_000}]
CHECK = [{"n": 70}, {"n": 3000}]


def reference(x):
    return x / x.square().mean().sqrt()


def make_inputs(n):
    return (torch.randn(n),)
