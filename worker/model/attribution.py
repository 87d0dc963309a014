"""Shares a step's time out among the operators of its census: as measured, or as estimated."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from operator import eq

from flopsmith.protocol.model import KernelTime, Origin, Rates
from flopsmith.worker.model.census import Census, Operator
from flopsmith.worker.model.markers import Launch, path_parts

_REDUCTIONS_A_KERNEL = 2
_STEPS_AN_ELEMENT = 4
"""FLOPs' worth of time that a fused operator takes for one element, with its indexing."""


@dataclass
class Spending:
    """By each operator's place in the census. The last entry is for what belongs to none."""

    time_us: list[float]
    launches: list[float]
    fused: list[list[int]] = field(default_factory=list)
    """The operators of each kernel whose time was shared out."""

    @classmethod
    def nothing(cls, census: Census) -> "Spending":
        zeros = [0.0] * (len(census.operators) + 1)
        return cls(zeros, zeros.copy())

    def share_out(self, time_us: float, launches: float, weights: dict[int, float]) -> None:
        total = sum(weights.values())
        for place, weight in weights.items():
            share = weight / total if total else 1 / len(weights)
            self.time_us[place] += share * time_us
            self.launches[place] += share * launches
        self.fused.append(list(weights))

    def fit(self, wall_us: float) -> None:
        """Makes the times add up to the step's. The GPU's idle time is charged to the launches."""
        busy_us, launches = sum(self.time_us), sum(self.launches)
        scale = min(wall_us / busy_us, 1) if busy_us else 1
        idle_us = max(wall_us - busy_us, 0) / (launches or 1)
        pairs = zip(self.time_us, self.launches, strict=True)
        self.time_us = [scale * time_us + idle_us * count for time_us, count in pairs]


def matrix_us(operator: Operator, rates: Rates) -> float:
    rate = rates.matrix_flops.get(operator.precision, rates.vector_flops)
    return 1e6 * operator.matrix_flops / rate


def _alone_us(operator: Operator, rates: Rates) -> float:
    """The estimated time of its own kernel."""
    moved = sum(access.bytes for access in (*operator.reads, *operator.writes))
    busy_us = max(1e6 * moved / rates.bytes_per_s, matrix_us(operator, rates))
    return operator.launches * (rates.launch_us + busy_us / rates.efficiency)


def estimated_eager(census: Census, rates: Rates) -> Spending:
    times = [_alone_us(operator, rates) for operator in census.operators]
    return Spending([*times, 0], [*(float(time > 0) for time in times), 0])


def estimated_compiled(census: Census, rates: Rates) -> Spending:
    """Takes it that all between two library calls is fused, up to two reductions a kernel."""
    spending, alone = Spending.nothing(census), estimated_eager(census, rates).time_us
    for places in _fusions(census.operators):
        time_us = alone[places[0]]
        if len(places) > 1:
            steps = _STEPS_AN_ELEMENT * sum(census.operators[place].elements for place in places)
            busy = max(census.bytes_needed(places) / rates.bytes_per_s, steps / rates.vector_flops)
            time_us = rates.launch_us + 1e6 * busy / rates.efficiency
        weights = {place: alone[place] for place in places}
        if unfused_us := sum(weights.values()):
            spending.share_out(min(time_us, unfused_us), 1, weights)
    return spending


def _fusions(operators: list[Operator]) -> Iterator[list[int]]:
    group: list[int] = []
    reductions = 0
    for place, operator in enumerate(operators):
        stands_alone = operator.is_library or operator.waits_for_the_gpu
        if group and (stands_alone or operators[group[0]].in_backward != operator.in_backward):
            yield group
            group, reductions = [], 0
        group.append(place)
        reductions += operator.is_reduction
        if stands_alone or reductions == _REDUCTIONS_A_KERNEL:
            yield group
            group, reductions = [], 0
    if group:
        yield group


def measured_eager(census: Census, launches: Iterable[Launch]) -> Spending:
    """From a trace of the census's own step."""
    spending = Spending.nothing(census)
    for launch in launches:
        if launch.marker.isdecimal():
            spending.time_us[int(launch.marker)] += launch.time_us
            spending.launches[int(launch.marker)] += 1
    return spending


def measured_compiled(
    census: Census, kernels: list[KernelTime], eager: Spending, rates: Rates
) -> Spending:
    """A fused kernel's time goes to its operators in proportion to their eager times."""
    weights = eager.time_us if any(eager.time_us) else estimated_eager(census, rates).time_us
    spending, sites = Spending.nothing(census), _Sites(census.operators)
    traced = [(kernel, sites.of(kernel)) for kernel in kernels]
    compiled = {place for _, places in traced for place in places}
    in_libraries = {
        place
        for kernel, places in traced
        for place in places
        if kernel.is_library and census.operators[place].is_library
    }
    elsewhere = []
    for kernel, places in traced:
        # A pointwise kernel has the line of a library's product among its origins, for a bias or a
        # view. But a product that no library has, as with one row, is in a fused kernel.
        alike = places & in_libraries if kernel.is_library else places - in_libraries
        if places:
            shares = {place: weights[place] for place in alike or places}
            spending.share_out(kernel.time_us, kernel.launches, shares)
        else:
            elsewhere.append(kernel)
    # What ran between the graphs, or has lost its origin, is the rest of the census.
    rest = {p: weights[p] for p in range(len(census.operators)) if p not in compiled and weights[p]}
    time_us, launches = (sum(k.time_us for k in elsewhere), sum(k.launches for k in elsewhere))
    if launches:
        spending.share_out(time_us, launches, rest or {len(census.operators): 1})
    return spending


class _Sites:
    """Finds the operators that an origin stands for, by its lines and then by its module."""

    def __init__(self, operators: list[Operator]) -> None:
        self._operators = operators
        self._places: dict[bool, dict[tuple[int, ...], dict[str, list[int]]]] = {}
        for place, operator in enumerate(operators):
            call, lines = operator.site
            modules = self._places.setdefault(operator.in_backward, {})
            path = (call.module if call else None) or ""
            modules.setdefault(lines, defaultdict(list))[path].append(place)
        self._near = cache(self._find)
        self._nearest = cache(self._nearest_lines)

    def of(self, kernel: KernelTime) -> set[int]:
        found = [(origin, self._near(origin, kernel.in_backward)) for origin in kernel.origins]
        # A line that only makes a view has no operator, and would bring in its whole function.
        exact = [
            near
            for origin, near in found
            if near and self._operators[near[0]].site.lines[-1:] == origin.lines[-1:]
        ]
        return set[int]().union(*(exact or (near for _, near in found)))

    def _find(self, origin: Origin, in_backward: bool) -> list[int]:
        wanted = path_parts(origin.module)[::-1]
        by_likeness: dict[int, list[int]] = defaultdict(list)
        for lines in self._nearest(origin.lines, in_backward):
            for path, places in self._places[in_backward][lines].items():
                alike = map(eq, path_parts(path)[::-1], wanted)
                by_likeness[sum(takewhile(bool, alike))] += places
        return by_likeness[max(by_likeness, default=0)]

    def _nearest_lines(self, wanted: tuple[int, ...], in_backward: bool) -> list[tuple[int, ...]]:
        """Compiled code may take other branches, and a graph break cuts off the outer frames."""
        likeness = {
            lines: (len(set(wanted).intersection(lines)), lines[-1:] == wanted[-1:])
            for lines in self._places.get(in_backward, {})
        }
        best = max(likeness.values(), default=(0, False))
        return [lines for lines in likeness if likeness[lines] == best and (best[0] or not wanted)]
