"""The gate of a SwiGLU layer, in plain PyTorch."""

import torch


def gate(a, b):
    return a * torch.sigmoid(a) * b
