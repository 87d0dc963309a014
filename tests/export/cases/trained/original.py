"""The task trains `x` and `w`, and never `bias`."""

import torch


def affine(x, w, bias):
    return x * x * w + bias


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.bias = torch.nn.Parameter(torch.ones(5)), torch.nn.Parameter(torch.ones(5))

    def forward(self, x):
        return x * x * self.w + self.bias
