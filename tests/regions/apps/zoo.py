"""A user's script with modules of many kinds. Importing it is not free."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

IMPORTS = []
IMPORTS.append(nn.Linear(2, 2))
WIDTH, GAIN = 16, 1.5
TABLE = torch.ones(WIDTH)


class Style(enum.Enum):
    GATED = 1
    PLAIN = 2


@dataclass
class Config:
    width: int = WIDTH
    style: Style = Style.GATED
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    label: str = "not read"


class Mlp(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.act = config, functools.partial(F.gelu, approximate="tanh")
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.down.weight = self.up.weight
        self.spare = nn.Linear(WIDTH, 3)

    def forward(self, x, shift=0.0):
        h = self.act(self.up(x.to(self.config.dtype)))
        if self.config.style is Style.GATED:
            h = h * x
        else:
            h = h + 1
            h = h / 2
        return GAIN * F.dropout(self.down(h), self.config.dropout, self.training) + shift


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(WIDTH), Mlp(config))

    def forward(self, x):
        return x + self.layers(x)


class Slot:
    def __init__(self, keys, position=None):
        self.keys, self.position, self.device = keys, position, keys.device


class Attended(NamedTuple):
    out: torch.Tensor
    cache: list
    weights: None


class Attention(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.qk = index, nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x, cache, *, mask=None):
        slot = cache[self.index]
        q, k = self.qk(x).chunk(2, -1)
        if slot.position is None:
            slot.keys = torch.cat([slot.keys, k], 1)
        else:
            slot.keys.index_copy_(
                1, slot.position + torch.arange(k.shape[1], device=slot.device), k
            )
            slot.position.add_(k.shape[1])
        out = F.scaled_dot_product_attention(q, slot.keys, slot.keys, mask)
        return Attended(out, cache, None)


class DeeperIsSmaller(Attention):
    def forward(self, x, cache, *, mask=None):
        return super().forward(x / math.sqrt(self.index + 1), cache, mask=mask).out


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(32, WIDTH) / 4)
        self.gains = nn.Parameter(torch.randn(32, WIDTH))

    def forward(self, x):
        shares, chosen = F.linear(x, self.router).float().softmax(-1).topk(2)
        return (shares[..., None] * self.gains[chosen]).sum(-2).to(x.dtype) * x


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Window(nn.Module):
    def __init__(self, every=None):
        super().__init__()
        self.seen, self.every = 3, every

    def forward(self, x):
        is_full = self.seen + 1 > 6 or (self.every and self.seen % self.every == 0)
        self.seen += 1
        return x * 2 if is_full else x + 1


class Picking(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.usual, self.other = nn.Linear(WIDTH, WIDTH), other

    def forward(self, x):
        if x.abs().max() > 1000:
            return self.other(x.clamp(-1000, 1000))
        return self.usual(x)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, WIDTH)

    def forward(self, tokens):
        return self.table(tokens)


class WithTable(nn.Module):
    def forward(self, x):
        return x * TABLE


class WithLambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = lambda x: x * 2

    def forward(self, x):
        return self.act(x)


def shifted_loss(logits, labels, smoothing=0.0):
    rows = logits[:, :-1].flatten(0, 1)
    return GAIN * F.cross_entropy(rows, labels[:, 1:].flatten(), label_smoothing=smoothing)


def in_chunks(x, decay):
    return (x.unflatten(1, (-1, 16)).cumsum(2).flatten(1, 2) * decay).transpose(1, 2)
