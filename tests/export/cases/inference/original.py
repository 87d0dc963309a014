"""Plain PyTorch, in many spellings. The task only ever runs it without gradients."""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GAIN = torch.linspace(0.5, 1.5, 8, device=DEVICE).requires_grad_()


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def _normalised(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        """As in Llama."""
        # In full precision.
        return self.weight * self._normalised(x.float()).to(x.dtype)

    def without_weight(self, x):
        return self._normalised(x)


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * self.gain


class Block(nn.Module):
    """The winner changes only its submodule."""

    def __init__(self, width):
        super().__init__()
        self.proj, self.scale = nn.Linear(width, width), Scale(width)

    def forward(self, x):
        return self.scale(self.proj(x))


class Head(nn.Module):
    """The winner builds it from other parts, and leaves out the dropout."""

    def __init__(self, width):
        super().__init__()
        self.inner = nn.Linear(width, 1, bias=False)
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.norm(x) * self.inner.weight[0])


class Inherits(nn.RMSNorm):
    def __init__(self, width):
        super().__init__(width, eps=1e-6)


def times(x, w):
    return x * w


def parts(x, *, gain):
    return {"scaled": times(x, gain), "pair": (times(x, x[0]), x.shape[0])}


def unjudged(x, w):
    return times(x, w).tanh()


def also_unjudged(x, w):
    return x * w


def by_global(x):
    return x * GAIN


def scale_(x, w):
    x.mul_(w)


def _scaler(gain):
    def scale(x):
        return x * gain

    return scale


closure = _scaler(GAIN)
