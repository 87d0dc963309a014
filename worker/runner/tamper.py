"""Notices when a kernel's code replaces a clock, a comparison or a part of the judge."""

import builtins
import json
import math
import operator
import sys
import time
import timeit

# Bound now, because a kernel can replace them in `builtins`.
from builtins import all, any, callable, isinstance, list, map, vars  # noqa: UP029
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton.testing

from flopsmith.protocol.failures import Refused

_ABSENT = object()


class Seal:
    """Remembers the functions as they were before the kernel was imported."""

    def __init__(self) -> None:
        self._before = [(owner, dict(vars(owner))) for owner in _watched()]

    def verify(self) -> None:
        for owner, before in self._before:
            now = vars(owner)
            if list(now) == list(before) and all(map(is_, now.values(), before.values())):
                continue
            # A new attribute of a class can hide an inherited one.
            names = before.keys() | now.keys() if isinstance(owner, type) else before.keys()
            for name in names:
                old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
                if new is not old and _matters(owner, name, old):
                    raise Refused(
                        "tampering",
                        f"the kernel's code replaced `{owner.__name__}.{name}`. Clocks, "
                        "comparisons and PyTorch's own functions must be left as they are.",
                    )


def _matters(owner: Any, name: str, old: Any) -> bool:
    if old is _ABSENT:
        return any(name in vars(base) for base in owner.__mro__[1:-1])
    return callable(old) or isinstance(old, ModuleType | staticmethod | classmethod | property)


def _watched() -> list[Any]:
    ours = [value for name, value in sys.modules.items() if name.startswith("flopsmith.")]
    our_classes = [
        value
        for module in ours
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    profiler = torch.autograd.profiler
    return [
        *(builtins, json, math, operator, time, timeit, np, np.testing, triton.testing),
        *(torch, torch.Tensor, torch.testing, torch.nn.functional, torch.linalg),
        *(torch.cuda, torch.cuda.streams.Event, torch.cuda.streams.Stream),
        *(profiler, profiler.profile, torch._C._autograd._KinetoEvent),
        torch._C._autograd._ProfilerResult,
        *ours,
        *our_classes,
    ]
