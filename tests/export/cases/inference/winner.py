import torch
import triton
import triton.language as tl
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GAIN = torch.linspace(0.5, 1.5, 8, device=DEVICE).requires_grad_()


@triton.jit
def _rows(x_ptr, w_ptr, y_ptr, cols, eps, NORM: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.program_id(0) * cols + at
    x = tl.load(x_ptr + row, at < cols, other=0.0)
    if NORM:
        x = x / tl.sqrt(tl.sum(x * x) / cols + eps)
    tl.store(y_ptr + row, x * tl.load(w_ptr + at, at < cols), at < cols)


def _launch(x, w, eps=None, out=None, block=32):
    y, cols = torch.empty_like(x) if out is None else out, x.shape[-1]
    _rows[(x.numel() // cols,)](x, w, y, cols, eps or 0.0, NORM=eps is not None, BLOCK=block)
    return y


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps
        block = triton.next_power_of_2(width)
        self.block = block

    def _normalised(self, x):
        return _launch(x, self.weight, self.eps, block=self.block)

    @torch.no_grad()
    def forward(self, x):
        return self._normalised(x)

    def without_weight(self, x):
        return self._normalised(x)


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, values):
        return _launch(values, self.gain)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.proj, self.scale = nn.Linear(width, width), Scale(width)

    def forward(self, x):
        return self.scale(self.proj(x))


class FusedNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        return _launch(x, self.weight, self.eps)


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.row = nn.Parameter(torch.empty(1, width))
        nn.init.normal_(self.row)
        self.norm = FusedNorm(width)

    def forward(self, x):
        return _launch(self.norm(x), self.row)


class Inherits(nn.RMSNorm):
    def __init__(self, width):
        super().__init__(width, eps=1e-6)

    def forward(self, x):
        return _launch(x, self.weight, self.eps)


def times(x, w):
    return _launch(x, w)


def parts(x, *, gain):
    return {"scaled": times(x, gain), "pair": (times(x, x[0]), x.shape[0])}


def also_unjudged(x, w):
    return _launch(x, w)


def by_global(x):
    return _launch(x, GAIN)


def scale_(x, w):
    _launch(x, w, out=x)


def _scaler(gain):
    def scale(x):
        return _launch(x, gain)

    return scale


closure = _scaler(GAIN)
