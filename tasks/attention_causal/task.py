"""Causal scaled dot-product attention, in float16."""

import torch

BENCH = [{"batch": 4, "heads": 32, "length": 2048, "dim": 128}]
CHECK = [
    {"batch": 1, "heads": 1, "length": 3, "dim": 64},
    {"batch": 2, "heads": 2, "length": 37, "dim": 128},
    {"batch": 1, "heads": 1, "length": 141, "dim": 128},
]


def reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def make_inputs(batch, heads, length, dim):
    return tuple(torch.randn(batch, heads, length, dim, dtype=torch.float16) for _ in range(3))
