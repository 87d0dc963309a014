"""An RMS norm over each head, with a weight, and then a rotary embedding of its halves."""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
DOMAIN = {"cos": (-1, 1), "sin": (-1, 1)}
BENCH = [{"batch": 4, "length": 4096, "heads": 32, "dim": 128}]
CHECK = [
    {"batch": 1, "length": 1, "heads": 1, "dim": 16},
    {"batch": 2, "length": 19, "heads": 3, "dim": 48},
    {"batch": 1, "length": 7, "heads": 5, "dim": 128},
]


def reference(x, weight, cos, sin):
    wide = x.float()
    normalised = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()
    first, second = normalised.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def make_inputs(batch, length, heads, dim):
    x = torch.randn(batch, length, heads, dim, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(dim, dtype=torch.bfloat16, requires_grad=True)
    angles = torch.rand(length, dim // 2) * 2 * torch.pi
    return x, weight, angles.cos(), angles.sin()
