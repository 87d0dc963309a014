"""Writes the layouts of a range's calls as formulas in its sizes, from calls without values."""

import itertools
import math
import random
from collections.abc import Callable, Sequence

from torch import Tensor

from flopsmith.protocol.export import Formula, OpRange, ValueFormula
from flopsmith.worker.task import Shape, free_sizes
from flopsmith.worker.tensors import dtype_name

_POINTS = 12

_Point = tuple[int, ...]
Values = list[Tensor | int | float]
"""The inputs of an op, or its outputs."""


class NoFormula(Exception):
    """Says why a range cannot be exported."""


def describe_range(
    shape: Shape, inputs_at: Callable[[Shape], Values], outputs_at: Callable[[Shape], Values]
) -> OpRange:
    """Raises `NoFormula`. Without one for the outputs, the compiler must fix each size."""
    sizes, chance = free_sizes(shape), random.Random(0)
    # A size of 1 has any stride. The ends show what is special about them when they are matched.
    spans = [(min(max(low, 2), high), high) for low, high in sizes.values()]
    points = [tuple(span[end] for span in spans) for end in (0, 1)]
    points += [tuple(chance.randint(*span) for span in spans) for _ in range(_POINTS)]
    shapes = [shape | dict(zip(sizes, point, strict=True)) for point in points]
    try:
        inputs = _formulas(list(sizes), points, list(map(inputs_at, shapes)))
    except NoFormula:
        raise
    except Exception as error:
        raise NoFormula(f"its inputs cannot be made at every size: {error}") from error
    try:
        outputs = _formulas(list(sizes), points, list(map(outputs_at, shapes)))
    except Exception:  # Such as host code that reads a value.
        outputs = None
    return OpRange(sizes, [_place_of(name, inputs) for name in sizes], inputs, outputs)


def _formulas(names: list[str], points: list[_Point], calls: list[Values]) -> list[ValueFormula]:
    def fitted(rows: Sequence[Sequence[int]]) -> tuple[Formula, ...]:
        return tuple(_fit(names, points, column) for column in zip(*rows, strict=True))

    formulas = []
    for values in zip(*calls, strict=True):
        if tensors := [value for value in values if isinstance(value, Tensor)]:
            shape, strides = (
                fitted([t.shape for t in tensors]),
                fitted([t.stride() for t in tensors]),
            )
            formulas.append(ValueFormula(dtype_name(tensors[0].dtype), shape, strides))
        elif isinstance(values[0], float):
            if len(set(values)) > 1:
                raise NoFormula("a float argument changes with the sizes")
            formulas.append(ValueFormula(number=values[0]))
        else:
            formulas.append(ValueFormula(number=_fit(names, points, [int(v) for v in values])))
    return formulas


def _fit(names: list[str], points: list[_Point], values: Sequence[int]) -> Formula:
    if len(set(values)) == 1:
        return Formula(0, (), values[0])
    for count in range(1, len(names) + 2):
        for used in itertools.combinations_with_replacement(range(len(names)), count):
            products = [math.prod(point[at] for at in used) for point in points]
            factor = (values[1] - values[0]) // max(products[1] - products[0], 1)
            offset = values[0] - factor * products[0]
            if [factor * product + offset for product in products] == list(values):
                return Formula(factor, tuple(names[at] for at in used), offset)
    raise NoFormula("a size or a stride is no multiple of the free sizes")


def _place_of(name: str, inputs: list[ValueFormula]) -> tuple[int, int | None]:
    wanted = Formula(1, (name,), 0)
    for at, value in enumerate(inputs):
        if wanted in (*value.shape, value.number):
            return at, value.shape.index(wanted) if wanted in value.shape else None
    raise NoFormula(f"{name} is neither an axis of a tensor nor an argument")
