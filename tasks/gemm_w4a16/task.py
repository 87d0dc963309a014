"""A few float16 rows times 4-bit weights, as in decoding.

Row 2i of the weights is in the low half of byte row i, and row 2i + 1 in the high half. Each
column has one scale for 128 rows, so k is a multiple of 128.
"""

import torch

BENCH = [{"m": 16, "n": 8192, "k": 8192}]
CHECK = [
    {"m": 1, "n": 3, "k": 128},
    {"m": 5, "n": 65, "k": 384},
    {"m": 19, "n": 21, "k": 1152},
]


def reference(x, packed, scales):
    nibbles = torch.stack((packed & 15, packed >> 4), dim=1).flatten(0, 1)
    return x @ ((nibbles.to(x.dtype) - 8) * scales.repeat_interleave(128, dim=0))


def make_inputs(m, n, k):
    x = torch.randn(m, k, dtype=torch.float16)
    packed = torch.randint(256, (k // 2, n), dtype=torch.uint8)
    return x, packed, torch.randn(k // 128, n, dtype=torch.float16)
