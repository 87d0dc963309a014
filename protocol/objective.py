"""Turns measurements into "is it better", for the referee, promotion, the tuner and the report.

The gap between two launches is the driver's, and differs from stream to stream: on an H100 it is
about 0.96 us on some and 1.18 us on others, for as long as they live. Each contender has its own
process, so no number of samples averages that out. Here all contenders get the same launch gap,
and what bias may be left is added to the interval.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate, combinations_with_replacement
from typing import Literal

from flopsmith.protocol.measurements import Measurement

Basis = Literal["measured", "estimated"]
Mode = Literal["forward", "training"]
Goal = Literal["auto", "device", "wall"]
"""The time that counts. `auto` is a gain in one, and no loss over 5% in the other."""
Standing = Literal["faster", "level", "slower"]

MAX_MEMORY = 1.1
"""By default, the most peak memory that a winner in training mode may need, over the start's."""

_MARGINS: dict[Basis, float] = {"measured": 1.01, "estimated": 1.02}
_KEPT_UNDER_STRESS = 0.8
_GAP_SPREAD_US = 0.4
"""An idle stretch this close to the benchmark's median one is a launch gap."""
_IDLE_BIAS = 0.12
"""How far a process can shift idle time, as a share of it."""
_BUSY_BIAS = 0.005
_BUSY_BIAS_US = 0.02
"""How far it can shift the kernels' own time, through where their code and buffers lie."""
_COPY_BIAS_US = 0.3
"""A traced memcpy includes a launch gap, which differs from process to process like the others."""
_TIMER_RESOLUTION_US = 0.01
_TAIL = 0.025
_HOST_BIAS = 0.35
"""How far a process can shift host time, through its core and its memory. It is set, not fitted."""
_STEP_BIAS_US, _HOST_STEP_BIAS = 10.0, 0.05
"""Likewise for a model's step: through its launch gaps, and where the host sets its pace."""
_MOST_LOSS = 1.05
"""In one kind of time, for a gain in the other."""


@dataclass(frozen=True)
class DeviceTime:
    """A contender's time, with the benchmark's common launch gap in place of its own."""

    turns_us: list[float]
    launch_gaps_us: float
    other_idle_us: float
    """Such as the wait for the host after an `.item()`."""
    copies: float

    @property
    def median_us(self) -> float:
        return statistics.median(self.turns_us)


@dataclass(frozen=True)
class Interval:
    """A ratio of two times, with its 95% interval. An estimate has one value for all three."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Objective:
    """When one kernel counts as better than another."""

    basis: Basis
    goal: Goal = "device"

    @property
    def margin(self) -> float:
        """The least speedup that counts."""
        return _MARGINS[self.basis]

    def standing(self, device: Interval, wall: Interval | None = None) -> Standing:
        if wall is None or self.goal == "device":
            return self._standing_in(device)
        if self.goal == "wall":
            return self._standing_in(wall)
        # A loss in wall time must be sure, since its interval is wide.
        if min(device.high, wall.high) * _MOST_LOSS < 1:
            return "slower"
        on_device, on_wall = self._standing_in(device), self._standing_in(wall)
        pays_on_wall = on_wall == "faster" and device.median * _MOST_LOSS >= 1
        return "faster" if pays_on_wall else on_device

    def _standing_in(self, speedup: Interval) -> Standing:
        if speedup.low > self.margin:
            return "faster"
        return "slower" if speedup.high * self.margin < 1 else "level"

    def holds_under_stress(self, speedup: float, under_stress: float) -> bool:
        """Whether four fifths of a speedup are left on larger or more peaked data."""
        return under_stress >= _KEPT_UNDER_STRESS * speedup


def device_times(contenders: Mapping[str, Measurement]) -> dict[str, DeviceTime]:
    """The times of contenders that took turns at one workload."""
    samples = [sample for one in contenders.values() for turn in one.turns for sample in turn]
    gaps = [gap for sample in samples for gap in sample.gaps_us]
    common_gap = statistics.median(gaps) if gaps else 0.0
    return {name: _with_common_gap(one, common_gap) for name, one in contenders.items()}


def speedup(mine: DeviceTime, over: DeviceTime) -> Interval:
    """The Hodges-Lehmann estimate from the turns' ratios, its interval widened by the bias."""
    return _interval(_ratios(mine, over), _bias(mine, over))


def overall_speedup(
    pairs: Sequence[tuple[DeviceTime, DeviceTime]], weights: Sequence[float]
) -> Interval:
    """The weighted geomean of the workloads' speedups. Each pair is a kernel and its rival.

    One process times all workloads, so its bias does not average out over them. The interval
    is from the turns that all of them have had.
    """
    if len(pairs) == 1:
        return speedup(*pairs[0])
    by_turn = zip(*(_ratios(*pair) for pair in pairs), strict=False)
    bias = geomean([1 + _bias(*pair) for pair in pairs], weights) - 1
    interval = _interval([geomean(turn, weights) for turn in by_turn], bias)
    median = geomean([speedup(*pair).median for pair in pairs], weights)
    return Interval(median, min(interval.low, median), max(interval.high, median))


def wall_us(device_us: float, host: Measurement) -> float:
    """Of calls in a row, whose pace the slower of the GPU and the host sets."""
    return max(device_us, host.host_us or 0)


def wall_speedup(
    mine: Measurement, over: Measurement, device_us: float, device: Interval
) -> Interval:
    """`device_us` is the kernel's own, and `device` its speedup in that.

    Where the GPU sets the pace, this is `device`. Otherwise the interval spans those of all
    pairs of processes, each widened by the bias that a process may have.
    """
    if not (mine.host_us and over.host_us):
        return device
    pairs = zip(mine.host_turns_us, over.host_turns_us, strict=False)
    hosts = [
        _interval([b / a for a, b in zip(own, other, strict=True)], _HOST_BIAS)
        for own, other in pairs
    ]
    level = math.sqrt(mine.host_us * over.host_us)

    def ratio(on_device: float, on_host: float) -> float:
        spread = math.sqrt(on_host)
        return max(device_us * on_device, level * spread) / max(device_us, level / spread)

    return Interval(
        ratio(device.median, statistics.geometric_mean(host.median for host in hosts)),
        ratio(device.low, min(host.low for host in hosts)),
        ratio(device.high, max(host.high for host in hosts)),
    )


def step_speedup(mine_us: Sequence[float], over_us: Sequence[float], host_bound: bool) -> Interval:
    """From the wall times of a model's step in turns, widened by the bias of its two processes."""
    ratios = [other / own for own, other in zip(mine_us, over_us, strict=True)]
    bias = _BUSY_BIAS + _STEP_BIAS_US / statistics.median(over_us)
    return _interval(ratios, bias + _HOST_STEP_BIAS * host_bound)


def overall_wall(walls: Sequence[Interval], weights: Sequence[float]) -> Interval:
    """The weighted geomean of each part, as if the workloads' errors all went one way."""
    return Interval(*(geomean(part, weights) for part in zip(*map(astuple, walls), strict=True)))


def geomean(values: Sequence[float], weights: Sequence[float]) -> float:
    if len(values) == 1:
        return values[0]
    return math.exp(statistics.fmean(map(math.log, values), weights))


def _ratios(mine: DeviceTime, over: DeviceTime) -> list[float]:
    return [other / own for own, other in zip(mine.turns_us, over.turns_us, strict=True)]


def _interval(ratios: Sequence[float], bias: float) -> Interval:
    means = sorted(math.sqrt(a * b) for a, b in combinations_with_replacement(ratios, 2))
    rank, widening = _lowest_rank(len(ratios)), 1 + bias
    return Interval(statistics.median(means), means[rank] / widening, means[-1 - rank] * widening)


def _with_common_gap(measurement: Measurement, common_gap: float) -> DeviceTime:
    turns_us, launch_gaps_us, other_idle_us = [], [], []
    for turn in measurement.turns:
        times = []
        for sample in turn:
            own = [gap for gap in sample.gaps_us if abs(gap - common_gap) <= _GAP_SPREAD_US]
            launch_gaps_us.append(len(own) * common_gap)
            other_idle_us.append(sum(sample.gaps_us) - sum(own))
            times.append(sample.span_us - sum(own) + launch_gaps_us[-1])
        # Disturbances only add time, so of two middle samples the lower is the steadier.
        turns_us.append(max(statistics.median_low(times), _TIMER_RESOLUTION_US))
    copies = [sample.copies for turn in measurement.turns for sample in turn]
    median = statistics.median
    return DeviceTime(turns_us, median(launch_gaps_us), median(other_idle_us), median(copies))


def _bias(one: DeviceTime, other: DeviceTime) -> float:
    """As a share of their ratio. An error in the common gap cancels where both have as many."""
    launch_gaps = abs(one.launch_gaps_us / one.median_us - other.launch_gaps_us / other.median_us)
    other_idle = one.other_idle_us / one.median_us + other.other_idle_us / other.median_us
    busy = _BUSY_BIAS + _BUSY_BIAS_US / min(one.median_us, other.median_us)
    copies = _COPY_BIAS_US * max(one.copies / one.median_us, other.copies / other.median_us)
    return busy + copies + _IDLE_BIAS * (launch_gaps + other_idle)


def _lowest_rank(turns: int) -> int:
    """Wilcoxon's signed-rank test: the largest rank sum whose chance is within `_TAIL`."""
    ways = [1]
    for rank in range(1, turns + 1):
        ways = [a + b for a, b in zip(ways + [0] * rank, [0] * rank + ways, strict=True)]
    return max(sum(below <= _TAIL * 2**turns for below in accumulate(ways)) - 1, 0)
