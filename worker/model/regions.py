"""Groups a step's calls into regions, and gives each its time and its floor."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from flopsmith.protocol.model import Rates, Region
from flopsmith.worker.model.attribution import Spending, matrix_us
from flopsmith.worker.model.calls import Call, Kind
from flopsmith.worker.model.census import Census

_MOST_SHAPES = 3
"""With more, a sequence grows from call to call, and the calls are one region."""
_PRODUCTS_IN_A_BLOCK = 2
_MOST_PATHS = 3
_Limit = Literal["memory", "compute", "launch"]


class Regions:
    """The regions of a census, in the order of their first calls."""

    def __init__(self, census: Census) -> None:
        self._census = census
        groups = self._up_to_a_layer(_grouped(self._with_work_of_their_own()))
        names = Counter[str]()
        self.calls: dict[str, list[Call]] = {}
        for calls in groups:
            name = re.sub(r"[^\w.]", "_", calls[0].kind.name, flags=re.ASCII)[:100]
            names[name.lower()] += 1
            number = names[name.lower()]
            self.calls[name if number == 1 else f"{name}-{number}"] = calls
        self._ids = {call: id for id, calls in self.calls.items() for call in calls}

    def ranked(
        self, spending: Spending, rates: Rates, is_measured: bool
    ) -> tuple[list[Region], float, float]:
        """With the time that lies in some region, and the headroom in it."""
        shared = self._shared(spending) if is_measured else set()
        regions, covered_us, headroom_us = [], 0.0, 0.0
        for id, calls in self.calls.items():
            limits: dict[_Limit, float] = defaultdict(float)
            inside = Counter[str]()
            time_us, moved = 0.0, 0
            for call in calls:
                own_us = sum(spending.time_us[place] for place in call.operators)
                floors, size = self._floor(call, rates)
                for limit, floor_us in floors.items():
                    limits[limit] += floor_us
                around = {self._ids[c] for c in call.outwards() if c in self._ids and c is not call}
                inside.update(sorted(around - {id}))
                if id not in around:  # A recursive call's time is in its caller's.
                    time_us, moved = time_us + own_us, moved + size
                if not around:
                    covered_us += own_us
                    headroom_us += max(own_us - sum(floors.values()), 0)
            places = {place for call in calls for place in call.operators}
            operators = [self._census.operators[place] for place in places]
            regions.append(
                Region(
                    name=calls[0].kind.name,
                    id=id,
                    calls=len(calls),
                    time_us=time_us,
                    # Fusion with its neighbours, or a cache, can beat the floor of a region alone.
                    floor_us=min(sum(limits.values()), time_us),
                    basis="share" if id in shared else "measured" if is_measured else "estimated",
                    limit=max(limits, key=limits.__getitem__),
                    bytes=moved,
                    matrix_flops=sum(operator.matrix_flops for operator in operators),
                    launches=round(sum(spending.launches[place] for place in places), 1),
                    mode="training" if any(op.in_backward for op in operators) else "forward",
                    where=_where(calls),
                    signature=statistics.mode(call.signature for call in calls),
                    inside=dict(inside),
                )
            )
        regions.sort(key=lambda region: (-region.headroom_us, -region.time_us))
        return regions, covered_us, headroom_us

    def _floor(self, call: Call, rates: Rates) -> tuple[dict[_Limit, float], int]:
        """Each pass is one kernel at best. What forward saves for backward is its own choice."""
        operators, whole = self._census.operators, set(call.operators)
        floors: dict[_Limit, float] = defaultdict(float)
        moved = 0
        for in_backward in (False, True):
            if places := [p for p in call.operators if operators[p].in_backward == in_backward]:
                moved += (size := self._census.bytes_needed(places, whole))
                limits: dict[_Limit, float] = {
                    "memory": 1e6 * size / rates.bytes_per_s,
                    "compute": sum(matrix_us(operators[place], rates) for place in places),
                    "launch": rates.launch_us,
                }
                limit = max(limits, key=limits.__getitem__)
                floors[limit] += limits[limit]
        return floors, moved

    def _shared(self, spending: Spending) -> set[str]:
        """The regions that hold a part of some kernel, and not the whole."""
        operators, shared = self._census.operators, set[str]()
        for places in spending.fused:
            callers = {operators[p].site.call if p < len(operators) else None for p in places}
            holders = [self._ids_around(call) for call in callers]
            shared |= set.union(*holders) - set.intersection(*holders)
        return shared

    def _ids_around(self, call: Call | None) -> set[str]:
        return {
            self._ids[outer] for outer in (call.outwards() if call else ()) if outer in self._ids
        }

    def _with_work_of_their_own(self) -> list[Call]:
        """A function that only passes a call on, or gets all of its caller's work, is no region."""
        calls = [call for call in self._census.calls if call.operators]
        passing_on = set()
        for call in calls:
            for outer in list(call.outwards())[1:]:
                if len(outer.operators) > len(call.operators):
                    break
                passing_on.add(outer if call.is_module else call)
        return [call for call in calls if call.is_module or call not in passing_on]

    def _up_to_a_layer(self, groups: list[list[Call]]) -> list[list[Call]]:
        """Leaves out what holds a stack of blocks, as the model does, unless it is a block too."""
        blocks = [calls for calls in groups if self._is_a_block(calls)]
        stacks: set[Call] = set()
        for calls in blocks:
            held = Counter(outer for call in calls for outer in list(call.outwards())[1:])
            stacks.update(outer for outer, count in held.items() if count > 1)
        return [calls for calls in groups if calls in blocks or stacks.isdisjoint(calls)]

    def _is_a_block(self, calls: list[Call]) -> bool:
        """Whether it has several products, and is repeated with other weights."""
        operators = self._census.operators

        def weights(call: Call) -> frozenset[object]:
            reads = (access for place in call.operators for access in operators[place].reads)
            return frozenset(access.buffer for access in reads if access.buffer.maker is None)

        forward = (operators[p] for p in calls[0].operators if not operators[p].in_backward)
        if sum(operator.matrix_flops > 0 for operator in forward) < _PRODUCTS_IN_A_BLOCK:
            return False
        if calls[0].is_module:
            return len({call.where for call in calls}) > 1 and bool(calls[0].kind.weights)
        return len(set(map(weights, calls))) > 1


def _grouped(calls: Iterable[Call]) -> list[list[Call]]:
    calls = list(calls)
    shapes: dict[Kind, set[object]] = defaultdict(set)
    for call in calls:
        shapes[call.kind].add(call.shape)
    groups: dict[tuple[Kind, object], list[Call]] = defaultdict(list)
    for call in calls:
        is_growing = len(shapes[call.kind]) > _MOST_SHAPES
        groups[call.kind, None if is_growing else call.shape].append(call)
    return list(groups.values())


def _where(calls: list[Call]) -> str:
    paths = list(dict.fromkeys(call.where for call in calls))
    if len(paths) > 1:
        paths = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths))
    return ", ".join(paths[:_MOST_PATHS]) + ", ..." * (len(paths) > _MOST_PATHS)
