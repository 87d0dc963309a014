"""One launch that streams its input. `--shape n=3000000` takes about 10 us on an H100."""

import torch

BENCH = [{"n": 500_000}]
CHECK = [{"n": 5}, {"n": 3000}]


def reference(x):
    return x * 2 + 1


def make_inputs(n):
    return (torch.randn(n),)
