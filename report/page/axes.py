"""Where a value lies along a chart's axis, and which values get a tick."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_MOST_TICKS = 6
_MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def log_around(cls, values: Iterable[float]) -> Self:
        """Ratios: twice as fast lies as far from 1 as half as fast."""
        usable = [each for each in values if 0 < each < math.inf] or [1]
        low, high = min(usable), max(usable)
        margin = max((high / low) ** _MARGIN, 1.05)
        return cls(low / margin, high * margin, is_log=True)

    def share(self, value: float) -> float:
        """From 0 to 1. What lies outside is drawn at the edge."""
        value = min(max(self.low, value), self.high)
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        if not self.is_log or self.high / self.low < 5:
            return self._even_ticks()
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            ticks = self._within(digit * 10.0**power for power in powers for digit in digits)
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]

    def _even_ticks(self) -> list[float]:
        least = (self.high - self.low) / _MOST_TICKS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
        steps = range(math.floor(self.low / step), math.ceil(self.high / step) + 1)
        return self._within(round(each * step, 10) for each in steps)

    def _within(self, values: Iterable[float]) -> list[float]:
        return [each for each in values if self.low <= each <= self.high]
