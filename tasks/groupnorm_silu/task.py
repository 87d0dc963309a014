"""A group norm with 32 groups, a weight and a bias, and SiLU. Channels are last in memory."""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
BENCH = [{"batch": 32, "channels": 320, "height": 64, "width": 64}]
CHECK = [
    {"batch": 1, "channels": 64, "height": 3, "width": 5},
    {"batch": 3, "channels": 96, "height": 7, "width": 9},
    {"batch": 2, "channels": 320, "height": 6, "width": 11},
]


def reference(x, weight, bias):
    normalised = torch.nn.functional.group_norm(x, 32, weight, bias, eps=1e-5)
    return torch.nn.functional.silu(normalised).contiguous(memory_format=torch.channels_last)


def make_inputs(batch, channels, height, width):
    x = torch.randn(batch, height, width, channels, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    return x, *torch.randn(2, channels, dtype=torch.bfloat16)
