"""A causal depthwise convolution of width 4, with a bias and SiLU. Channels are last in memory."""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
BENCH = [{"batch": 8, "length": 2048, "channels": 4096}]
CHECK = [
    {"batch": 1, "length": 2, "channels": 5},
    {"batch": 3, "length": 37, "channels": 130},
    {"batch": 2, "length": 301, "channels": 24},
]


def reference(x, weight, bias):
    (_, length, channels), width = x.shape, weight.shape[1]
    padded = torch.nn.functional.conv1d(
        x.transpose(1, 2), weight[:, None], bias, padding=width - 1, groups=channels
    )
    return torch.nn.functional.silu(padded[..., :length]).transpose(1, 2).contiguous()


def make_inputs(batch, length, channels):
    shapes = ((batch, length, channels), (channels, 4), channels)
    return tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
