"""The ratio of two kernels' times, from calls that were made in pairs."""

import math
import statistics
from collections.abc import Sequence

from flopsmith.judge.verdict import Ratio

_TAIL = 0.025


def paired_ratio(others: Sequence[float], mine: Sequence[float]) -> Ratio:
    """The median ratio with its 95% interval, which assumes nothing about the noise's shape."""
    ratios = sorted(other / own for other, own in zip(others, mine, strict=True))
    rank = _lowest_rank(len(ratios))
    return Ratio(speedup=statistics.median(ratios), low=ratios[rank], high=ratios[-1 - rank])


def _lowest_rank(count: int) -> int:
    """The sign test: the most samples that can lie below the interval, at a risk of `_TAIL`."""
    chance = 0.0
    for below in range(count):
        chance += math.comb(count, below) / 2**count
        if chance > _TAIL:
            return max(below - 1, 0)
    return 0
