"""What the searches at other workloads say about the one that is searched next."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from math import inf
from typing import NamedTuple

from flopsmith.protocol.referee import BenchWorkload
from flopsmith.tuner.search import TriedConfig

_MOST_SEEDS = 4
_FAR_BEHIND = 1.25
_NEAR = 32
"""The ratio of two sizes up to which a config that is far behind at both is so between them."""
_WITHIN_REACH = 1.03

Values = dict[str, int]
"""A config, by its knobs' labels."""


class Searched(NamedTuple):
    workload: BenchWorkload
    trials: Sequence[TriedConfig]
    """The fastest first."""

    @property
    def best_us(self) -> float:
        return self.trials[0].time_us or inf

    def far_behind(self) -> list[Values]:
        """Those with no time too."""
        limit = _FAR_BEHIND * self.best_us
        return [trial.config for trial in self.trials if (trial.time_us or inf) > limit]


@dataclass(frozen=True)
class HeadStart:
    seeds: Sequence[Values] = ()
    """To try before the budget begins."""
    losers: Sequence[Values] = ()
    enough_us: float = 0
    """A time that a search is unlikely to beat by more than noise."""


def head_start(workload: BenchWorkload, neighbours: Sequence[Searched]) -> HeadStart | None:
    """From the next smaller and the next larger workload. None unless both were searched.

    Between two workloads, the best config is seldom far from both of theirs.
    """
    if len(neighbours) < 2:
        return None
    below, above = neighbours
    ranked = chain.from_iterable(zip_longest(below.trials, above.trials))
    seeds = [trial.config for trial in ranked if trial and trial.time_us][:_MOST_SEEDS]
    up, down = growth(below.workload, workload), growth(workload, above.workload)
    if up is None or down is None or inf in (below.best_us, above.best_us):
        return HeadStart(seeds)
    others = above.far_behind() if up * down <= _NEAR else []
    losers = [config for config in below.far_behind() if config in others]
    # A larger call takes no less time, and a smaller one no less for its size.
    return HeadStart(seeds, losers, _WITHIN_REACH * max(below.best_us, above.best_us / down))


def growth(small: BenchWorkload, large: BenchWorkload) -> float | None:
    """The most that the work can grow. None unless the calls differ only in sizes that grow."""
    if small.function != large.function or small.shape.keys() != large.shape.keys():
        return None
    factor = 1.0
    for name, low in small.shape.items():
        high = large.shape[name]
        if type(low) is int and type(high) is int and 0 < low <= high:
            factor *= high / low
        elif low != high:
            return None
    return factor
