"""A task's timed shapes, as `--shape` changes them and as task.py states them."""

import itertools
import math
from dataclasses import dataclass, field

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.referee import shape_text
from flopsmith.worker.capture.codegen import shape_list
from flopsmith.worker.task import MAX_SHAPES, Shape, free_sizes

_MOST_STEPS = {1: 8, 2: 2, 3: 1}
"""Along each free size, by how many are free."""
_CROWDING = 0.6
_MOST_FREE_SIZES = max(_MOST_STEPS)


@dataclass
class Bench:
    shapes: list[Shape] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    ranges: list[Shape] = field(default_factory=list)

    def add(self, shape: Shape, weight: int = 1) -> None:
        if shape not in self.shapes:
            self.shapes.append(shape)
            self.weights.append(weight)

    def statements(self, replaces: bool = False) -> str:
        """For task.py. If it `replaces` an earlier BENCH, it leaves none of that in force."""
        has_weights = replaces or len(set(self.weights)) > 1
        weights = [f"BENCH_WEIGHTS = {self.weights}"] * has_weights
        ranges = [shape_list("RANGES", self.ranges)] if self.ranges else ["RANGES = []"] * replaces
        return "\n".join([shape_list("BENCH", self.shapes), *weights, *ranges])


def bench_at(own: list[Shape], wanted: list[Shape]) -> Bench:
    """Each of `wanted` changes every kind of call among the task's `own` shapes that it fits."""
    bench = Bench()
    for given in wanted:
        for shape in _kinds_with(given, own):
            bench.ranges += [shape | given] * bool(_require_sizes(given, shape))
            for point in _points_in(shape | given):
                bench.add(point)
    for shape in () if wanted else own:
        bench.add(shape)
    if len(bench.shapes) > MAX_SHAPES:
        raise UsageError(
            f"--shape gives {len(bench.shapes)} shapes to time, and the limit is {MAX_SHAPES}. "
            "Give fewer, or choose one kind of call, as with call=NAME."
        )
    return bench


def _require_sizes(given: Shape, shape: Shape) -> dict[str, tuple[int, int]]:
    """The free sizes of `given`."""
    for name in (name for name in given if type(shape[name]) is int):
        if isinstance(given[name], str) and name not in free_sizes(given):
            raise UsageError(f"--shape sets {name} to {given[name]}. Give a size, or a range.")
    for name in (name for name in free_sizes(given) if type(shape[name]) is not int):
        raise UsageError(f"--shape gives {name} a range, and it is no size: it is {shape[name]}.")
    if len(free := free_sizes(given)) > _MOST_FREE_SIZES:
        raise UsageError(f"--shape has {len(free)} ranges, and the limit is {_MOST_FREE_SIZES}.")
    return free


def _points_in(shape: Shape) -> list[Shape]:
    """Where a range is timed: at its ends, and at powers of two between.

    Those lie closer towards the upper end, where the best tile changes with each doubling.
    """
    free = free_sizes(shape)

    def sizes(low: int, high: int) -> list[int]:
        steps = min(math.ceil(math.log2(high / low)), _MOST_STEPS[len(free)])
        between = (low * (high / low) ** (step / steps) ** _CROWDING for step in range(1, steps))
        powers = (1 << round(math.log2(size)) for size in between)
        return sorted({low, high, *(size for size in powers if low < size < high)})

    points = itertools.product(*(sizes(*ends) for ends in free.values()))
    return [shape | dict(zip(free, point, strict=True)) for point in points]


def _kinds_with(given: Shape, own: list[Shape]) -> list[Shape]:
    """The first shape of each kind, such as each dtype, that has the same sizes as the first."""
    fitting = [
        shape
        for shape in own
        if given.keys() <= shape.keys() and given.get("call") in (None, shape.get("call"))
    ]
    if not fitting:
        known = "; ".join(dict.fromkeys(map(shape_text, own)))
        raise UsageError(
            f"--shape names {', '.join(given)}, and no shape of the task has that. "
            f"Its shapes are: {known or 'fixed'}."
        )
    kinds: dict[str, Shape] = {}
    for shape in (shape for shape in fitting if shape.keys() == fitting[0].keys()):
        kind = [value for value in (shape | given).values() if type(value) not in (int, float)]
        kinds.setdefault(repr(kind), shape)
    return list(kinds.values())
