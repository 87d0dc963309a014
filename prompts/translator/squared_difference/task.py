"""The squared difference of two tensors, element by element."""

import torch

BENCH = [{"n": 2**26}]
CHECK = [{"n": 1}, {"n": 77}, {"n": 4099}]


def reference(a, b):
    return (a.float() - b.float()).square().to(a.dtype)


def make_inputs(n):
    return torch.randn(n, dtype=torch.float16), torch.randn(n, dtype=torch.float16)
