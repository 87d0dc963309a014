"""Times two calls against each other on a GPU."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import triton.testing


def race(original: Callable[[], Any], exported: Callable[[], Any]) -> tuple[float, list[float]]:
    """The exported call's microseconds, and its speedup in each of nine turns, sorted.

    They take turns because a card's clock drifts by more than many gains.
    """
    with torch.no_grad():
        turns = [
            [triton.testing.do_bench(each, return_mode="median") for each in (original, exported)]
            for _ in range(9)
        ]
    return 1000 * statistics.median(b for _, b in turns), sorted(a / b for a, b in turns)
