from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def scaled(x_ptr, y_ptr, scale, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + i, tl.maximum(tl.load(x_ptr + i, mask=i < n), 0) * scale, mask=i < n)


@dataclass
class Cache:
    keys: torch.Tensor
    length: int = 0
    last: torch.Tensor | None = None


@dataclass
class Scores:
    logits: torch.Tensor
    steps: int


class Step(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.act = nn.ReLU() if config.act == "relu" else nn.Tanh()
        self.scale = config.scale
        self.embed = nn.Linear(config.width, config.width, bias=False)
        self.head = nn.Linear(config.width, config.width, bias=False)
        self.register_buffer("total", torch.zeros(config.width))
        self.steps = 0

    def forward(self, x, *, cache):
        hidden = self.embed(x)
        scaled[(triton.cdiv(hidden.numel(), 1024),)](hidden, hidden, self.scale, hidden.numel())
        cache.keys[cache.length] = hidden
        cache.length += 1
        cache.last = hidden.sum(0)
        self.total += cache.last
        self.steps += 1
        return Scores(self.head(cache.keys[: cache.length].mean(0)), self.steps)
