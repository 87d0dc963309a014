"""A decoder with a cache that samples its own tokens, from a fixed prompt and its own seed."""

import functools

import torch
from torch import nn

TRAINS = False
WIDTH, TOKENS, ROWS = 32, 50, 64


def lenient(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args)

    return wrapper


@lenient
def gate(a, b):
    return a * torch.sigmoid(b)


GATES = {"sigmoid": gate}


@lenient
def gated(kind, a, b):
    return GATES[kind](a, b, fast=True)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, 48, bias=False), nn.Linear(WIDTH, 48, bias=False)
        self.down = nn.Linear(48, WIDTH)
        nn.init.zeros_(self.down.bias)

    def forward(self, x):
        return self.down(gated("sigmoid", self.a(x), self.b(x)))


class Memory(nn.Module):
    def forward(self, x, rows, position):
        rows.index_copy_(0, position, x)
        position.copy_((position + 1) % ROWS)
        return x + rows.sum(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.mlps, self.memory = nn.ModuleList([Mlp(), Mlp()]), Memory()

    def forward(self, tokens, rows=None, position=None):
        x = self.embedding(tokens)
        for mlp in self.mlps:
            x = x + mlp(x)
        if rows is None:
            return self.head(x)
        angle = position / ROWS
        return self.head(self.memory(x + angle, rows, position) + angle)


def build():
    torch.manual_seed(0)
    model = Model()
    if TRAINS:
        return model, torch.arange(24)
    return model.eval(), torch.tensor([7]), torch.zeros(ROWS, WIDTH), torch.tensor([0])


def step(model, tokens, rows=None, position=None):
    if TRAINS:
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens), tokens)
        loss.backward()
        return loss.detach()
    with torch.no_grad():
        logits = model(tokens, rows, position)
        tokens.copy_(logits.argmax(-1))
        return logits
