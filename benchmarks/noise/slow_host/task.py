"""The task of `affine`, with a start whose launch is the same and whose host code is slow."""

import torch

BENCH = [{"n": 500_000}]
CHECK = [{"n": 5}, {"n": 3000}]


def reference(x):
    return x * 2 + 1


def make_inputs(n):
    return (torch.randn(n),)
