"""The calls that an example made of original.py, with fresh random data."""

import json
import math
from pathlib import Path

import torch

reference = "original.py"
MODULE = "ops"
DOMAIN = {"rows": "fixed"}

BENCH = [
    {"call": "pick_1", "x_0": 12, "x_1": 40, "rows_0": 7, "scale": 2.0},
    {"call": "pick_2", "x_0": 12, "x_1": 40, "rows_0": 5, "scale": 0.5},
]
CHECK = [
    {"call": "pick_1", "x_0": 12, "x_1": 40, "rows_0": 7, "scale": 2.0},
    {"call": "pick_2", "x_0": 12, "x_1": 40, "rows_0": 5, "scale": 0.5},
    {"call": "pick_1", "x_0": 9, "x_1": 31, "rows_0": 11, "scale": 1.5},
    {"call": "pick_2", "x_0": 13, "x_1": 31, "rows_0": 7, "scale": 0.375},
]


def pick_1(x_0, x_1, rows_0, scale):
    return {
        "function": "pick",
        "args": {
            "x": torch.randn((x_0, x_1)).to(torch.float32),
            "rows": recorded("rows 5f8b2b", (rows_0,)).to(torch.int64),
            "scale": scale,
        },
        "kwargs": {
            "relu": True,
        },
    }


def pick_2(x_0, x_1, rows_0, scale):
    return {
        "function": "pick",
        "args": {
            "x": torch.randn((x_0, x_1)).to(torch.float32),
            "rows": recorded("rows 2bef59", (rows_0,)).to(torch.int64),
            "scale": scale,
        },
    }


def make_inputs(call, **shape):
    return globals()[call](**shape)


def recorded(name, shape, distinct_below=0):
    """The example's values. A larger shape repeats them, unless they have to be distinct."""
    values = torch.tensor(json.loads(Path(__file__).with_name("values.json").read_text())[name])
    count = math.prod(shape)
    if len(values) < count <= distinct_below:
        seeded = torch.Generator().manual_seed(sum(name.encode()))  # What fits once always does.
        values = torch.randperm(distinct_below, generator=seeded, device="cpu").to(values.device)
        return values[:count].view(shape)
    return values.repeat(count // len(values) + 1)[:count].view(shape)
