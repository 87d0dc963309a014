import constants
import torch
from constants import halved

BENCH = [{"n": 2**25}]
CHECK = [{"n": 5}, {"n": 300}]


def reference(y, x):
    y.add_(x, alpha=constants.ALPHA)
    return y, halved(x)


def make_inputs(n):
    return torch.randn(n), torch.randn(n)
