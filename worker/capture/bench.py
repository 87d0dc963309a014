"""A task's timed shapes, as `--shape` changes them and as task.py states them."""

from dataclasses import dataclass, field

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.referee import shape_text
from flopsmith.worker.capture.codegen import shape_list
from flopsmith.worker.task import MAX_SHAPES, Shape


@dataclass
class Bench:
    shapes: list[Shape] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)

    def add(self, shape: Shape, weight: int = 1) -> None:
        if shape not in self.shapes:
            self.shapes.append(shape)
            self.weights.append(weight)

    def statements(self, replaces: bool = False) -> str:
        """For task.py. If it `replaces` an earlier BENCH, it leaves none of that in force."""
        has_weights = replaces or len(set(self.weights)) > 1
        weights = [f"BENCH_WEIGHTS = {self.weights}"] * has_weights
        return "\n".join([shape_list("BENCH", self.shapes), *weights])


def bench_at(own: list[Shape], wanted: list[Shape]) -> Bench:
    """Each of `wanted` changes every kind of call among the task's `own` shapes that it fits."""
    bench = Bench()
    for given in wanted:
        for shape in _kinds_with(given, own):
            bench.add(shape | given)
    for shape in () if wanted else own:
        bench.add(shape)
    if len(bench.shapes) > MAX_SHAPES:
        raise UsageError(
            f"--shape gives {len(bench.shapes)} shapes to time, and the limit is {MAX_SHAPES}. "
            "Give fewer, or choose one kind of call, as with call=NAME."
        )
    return bench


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
