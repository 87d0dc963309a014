"""Chooses a kernel for each workload, and the fewest tests on a call's arguments that find it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from flopsmith.protocol.objective import geomean
from flopsmith.protocol.referee import BenchWorkload, Trait

MOST_BRANCHES = 6
_TOLERANCES = (1.02, 1.05, 1.1, 1.25, math.inf)
"""How far behind a workload's fastest kernel another may be, if that saves a branch."""
_NO_LOSS = 1.005
_MOST_TRAITS = 4
_NEAR = 4

Times = Mapping[str, float]
"""Of kernels at one workload, by their source, on any scale. The first is what runs there now."""


@dataclass(frozen=True)
class Test:
    """That a trait of a call is at most a size, or else has a value."""

    trait: Trait

    def holds_at(self, workload: BenchWorkload) -> bool:
        own, limit = workload.value_of(self.trait), self.trait.value
        return own <= limit if type(own) is int and type(limit) is int else own == limit


@dataclass(frozen=True)
class Branch:
    """One arm of an `if`, `elif`, `else` chain."""

    tests: tuple[Test, ...]
    """All must hold. The last arm has none."""
    source: str
    workloads: tuple[int, ...]


Plan = dict[str, list[Branch]]
"""By the function that is called."""


def plan_dispatch(
    workloads: Sequence[BenchWorkload], times: Sequence[Times], most: int = MOST_BRANCHES
) -> Plan:
    """No workload gets a kernel that is slower there than the one that it has."""
    plan: Plan = {}
    for function in dict.fromkeys(workload.function for workload in workloads):
        own = tuple(at for at, workload in enumerate(workloads) if workload.function == function)
        for tolerance in _TOLERANCES:
            plan[function] = _branches(workloads, times, own, tolerance, splits=most > 1)
            if len(plan[function]) <= most:
                break
    return plan


def _branches(
    workloads: Sequence[BenchWorkload],
    times: Sequence[Times],
    own: tuple[int, ...],
    tolerance: float,
    splits: bool,
) -> list[Branch]:
    traits = _telling_traits([workloads[at] for at in own]) if splits else []

    def fastest(group: tuple[int, ...], tolerance: float) -> str | None:
        def suits(source: str, at: int) -> bool:
            now, least = next(iter(times[at].values())), min(times[at].values())
            return times[at].get(source, math.inf) <= min(now * _NO_LOSS, least * tolerance)

        weights = [workloads[at].weight for at in group]
        fit = (source for source in times[group[0]] if all(suits(source, at) for at in group))
        return min(
            fit, key=lambda s: geomean([times[at][s] for at in group], weights), default=None
        )

    @cache
    def fewest(group: tuple[int, ...]) -> list[Branch]:
        if source := fastest(group, tolerance):
            return [Branch((), source, group)]
        ways = []
        for test in (test for trait in traits for test in _tests(trait, workloads, group)):
            inside = tuple(at for at in group if test.holds_at(workloads[at]))
            first = [Branch(_with(test, b.tests), b.source, b.workloads) for b in fewest(inside)]
            ways.append(first + fewest(tuple(at for at in group if at not in inside)))
        # Calls that no test tells apart share what loses at none, or else keep what they have.
        shared = fastest(group, math.inf) or next(iter(times[group[0]]))
        return min(ways, key=cost, default=[Branch((), shared, group)])

    def cost(branches: list[Branch]) -> tuple[int, int, float]:
        pairs = ((at, branch.source) for branch in branches for at in branch.workloads)
        slowness = sum(workloads[at].weight * math.log(times[at].get(s, 1)) for at, s in pairs)
        return len(branches), sum(len(branch.tests) for branch in branches), slowness

    return fewest(own)


def _with(outer: Test, inner: tuple[Test, ...]) -> tuple[Test, ...]:
    """A test on the same trait further in is the tighter one."""
    return inner if any(test.trait.key == outer.trait.key for test in inner) else (outer, *inner)


def _telling_traits(workloads: Sequence[BenchWorkload]) -> list[Trait]:
    """Those that all the calls have and that differ. Of two that order them alike, the first."""
    by_order: dict[tuple[int, ...], Trait] = {}
    for trait in workloads[0].traits:
        values = [workload.value_of(trait) for workload in workloads]
        if {type(value) for value in values} == {type(trait.value)} and len(set(values)) > 1:
            ranked = sorted({value for value in values if value is not None})
            by_order.setdefault(tuple(ranked.index(v) for v in values if v is not None), trait)
    return list(by_order.values())[:_MOST_TRAITS]


def _tests(
    trait: Trait, workloads: Sequence[BenchWorkload], group: tuple[int, ...]
) -> Iterator[Test]:
    """Each parts the group in two."""
    found = (workloads[at].value_of(trait) for at in group)
    values = sorted({value for value in found if value is not None})
    for low, high in pairwise(values):
        limit = _boundary(low, high) if type(low) is int and type(high) is int else low
        yield Test(Trait(trait.argument, trait.kind, limit))


def _boundary(low: int, high: int) -> int:
    """The last size for the kernel that won at `low`.

    A config that just fills the card there needs a second wave a little above it. The other
    takes no longer than at `high`, so it gets all between, unless the two are far apart.
    """
    if high <= _NEAR * low:
        return low
    middle = math.isqrt(max(low, 1) * max(high, 1))
    return min(max(low, 1 << (middle.bit_length() - 1)), high - 1)
