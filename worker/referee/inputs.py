"""The shapes at which a kernel is called, and how their inputs may be altered within the domain."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.runner import CallReport, Transform
from flopsmith.worker.task import Shape, Task, free_sizes, is_rare
from flopsmith.worker.tensors import Arguments, flat, tensors_in
from flopsmith.worker.transforms import PATTERNS, can_have

Hidden = Literal["ragged", "aligned"]

_ALIGNMENTS = (128, 64, 32, 16)
_SCALINGS = {"negated": -1.0, "scaled by 50": 50.0, "scaled by 1/50": 0.02}
_LARGER = 4.0
_MOST_SCALED_ALONE = 8
_ALWAYS_ALTERED = _SOMETIMES_ALTERED = 8
"""A network has hundreds of weights, and a call for each would use up a kernel's time."""
_LARGE_WEIGHTS_ALTERED = 3
_random = secrets.SystemRandom()


@dataclass(eq=False)
class Case:
    """A shape at which kernels are called, with what the starting kernel did there."""

    shape: Shape
    kind: Literal["CHECK", "BENCH"] | Hidden
    key: str = field(default_factory=lambda: secrets.token_hex(4))
    seconds: float = 0.0
    """What one call of the starting kernel took."""
    elements: int = 0
    """In the inputs."""
    by_pytorch: set[int] = field(default_factory=set)
    """The outputs that the starting kernel leaves to PyTorch alone."""
    has_answer: bool = True
    """False if the reference's result was empty or not finite."""
    report: CallReport | None = None
    """Of a watched call of the starting kernel."""
    results_only: bool = False
    """An unusual call, which a kernel may leave to PyTorch."""

    @property
    def is_hidden(self) -> bool:
        return self.kind not in ("CHECK", "BENCH")

    def __str__(self) -> str:
        if self.kind == "ragged":
            return "a hidden shape with odd sizes"
        if self.kind == "aligned":
            return "a hidden shape with round sizes"
        return ", ".join(f"{name}={value}" for name, value in self.shape.items()) or "its shape"


def hidden_shape(task: Task, kind: Hidden) -> Shape:
    """Near a CHECK shape, keeping what all the task's shapes have in common.

    The aligned one matters most with no GPU: a kernel's fast path for round sizes would
    otherwise run only at BENCH, where it cannot be interpreted.
    """
    plain = [shape for shape in task.check if not is_rare(shape)]
    if any(shape.get("gradients") is True for shape in task.bench):
        plain = [shape for shape in plain if shape.get("gradients") is True] or plain
    by_size = sorted(plain or task.check, key=volume)
    base = _random.choice(by_size[len(by_size) // 2 :])
    sizes = {name: _values(task, name) for name, value in base.items() if _is_size(value)}
    varying = {name: values for name, values in sizes.items() if len(set(values)) > 1} or sizes
    vary = _ragged if kind == "ragged" else _aligned
    chosen = {name: vary(base[name], values) for name, values in varying.items()}
    # Recorded indices are valid only at the task's own sizes.
    if task.original and "fixed" in task.domains.values():
        chosen = {name: size for name, size in chosen.items() if size >= min(varying[name])}
    return base | chosen


def shape_inside(shape: Shape) -> Shape:
    """A random one of a range, evenly on a log scale."""
    free = free_sizes(shape).items()
    return shape | {n: round(low * (high / low) ** _random.random()) for n, (low, high) in free}


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def volume(shape: Shape) -> int:
    return math.prod(filter(_is_size, shape.values()))


def _values(task: Task, name: str) -> list[int]:
    return [shape[name] for shape in (*task.check, *task.bench) if _is_size(shape.get(name))]


def _ragged(size: int, values: list[int]) -> int:
    if len(set(values)) > 1 and all(value.bit_count() == 1 for value in values):
        return _random.choice([value for value in values if value <= 2 * size])
    step = math.gcd(*values)
    wanted = size * _random.uniform(0.6, 1.3) + _random.randint(1, 3)
    return max(min(values), min(round(wanted / step) * step, max(*values, 2 * step)))


def _aligned(size: int, values: list[int]) -> int:
    alignment = next((step for step in _ALIGNMENTS if step <= 4 * size), 1)
    step = math.lcm(alignment, math.gcd(*values))
    return min(max(step, size // step * step), max(values))


def scalings(task: Task, arguments: Arguments) -> Iterator[tuple[str, Transform]]:
    """Transforms that scale or centre one input, each with a phrase that describes it."""
    for index, name, tensor in _floats_to_alter(task, arguments):
        for phrase, factor in _SCALINGS.items():
            if stays_inside(task, name, tensor, factor):
                yield f"with `{name}` {phrase}", [(index, "scale", factor)]
        if _is_positive(tensor) and stays_inside(task, name, tensor, -1.0):
            restored = _back_in_pattern(task, index, name, tensor)
            yield f"with `{name}` centred on zero", [(index, "centre", 0.0), *restored]


def one_signed(task: Task, arguments: Arguments) -> Iterator[tuple[str, Transform]]:
    """Transforms that give one input one sign. They catch a maximum that starts from zero."""
    for index, name, tensor in _floats_to_alter(task, arguments):
        if stays_inside(task, name, tensor, -1.0):
            yield f"with `{name}` all negative", [(index, "sign", -1.0)]
            yield f"with `{name}` all positive", [(index, "sign", 1.0)]


def stress_data(task: Task, arguments: Arguments) -> dict[str, Transform]:
    """Larger and more peaked data, as trained models have, each with a phrase that describes it."""
    floats = [found for found in _alterable(task, arguments) if found[2].is_floating_point()]
    floats.sort(key=lambda found: -found[2].numel())
    larger = [
        (name, (index, "scale", _LARGER))
        for index, name, tensor in floats
        if stays_inside(task, name, tensor, _LARGER)
    ]
    transforms: dict[str, Transform] = {}
    for name, step in larger[:_MOST_SCALED_ALONE]:
        transforms.setdefault(f"with `{name}` multiplied by {_LARGER:g}", [step])
    if len(larger) > 1:
        transforms[f"with every float input multiplied by {_LARGER:g}"] = [
            step for _, step in larger
        ]
    unbounded = [i for i, name, _ in floats if not isinstance(task.domains.get(name), tuple)]
    if unbounded:
        transforms["with heavy tails in every float input"] = [(i, "peak", 0.0) for i in unbounded]
    return transforms


def shuffle(task: Task, arguments: Arguments) -> Transform:
    """New inputs with like values in other places. Indices stay, if anything else can move."""
    movable = _alterable(task, arguments) if task.may_shuffle else []
    # Prepared weights are known before a call, so some other input must move too.
    others = [found for found in movable if found[1] not in task.weights]
    floats = [found for found in movable if found[2].is_floating_point()]
    chosen = [found for found in floats if found[1] not in task.weights] or others
    chosen = [*chosen, *(found for found in floats if found[1] in task.weights)] or movable
    # Or the zeros of a triangular matrix would move in among its values.
    transform: Transform = [
        (index, "mirror", 0.0)
        for index, name, tensor in chosen
        if task.domains.get(name) in ("upper", "lower") and can_have("symmetric", tensor)
    ]
    transform += [(i, "roll", _random.randrange(flat(t).numel())) for i, _, t in chosen]
    # Moving values changes no sum or maximum of all of them, so one input also shrinks a little.
    for index, name, tensor in chosen[:1]:
        factor = _random.uniform(0.75, 1)
        if tensor.is_floating_point() and stays_inside(task, name, tensor, factor):
            transform.append((index, "scale", factor))
    return transform + [step for found in chosen for step in _back_in_pattern(task, *found)]


def _alterable(task: Task, arguments: Arguments) -> list[tuple[int, str, Tensor]]:
    named = enumerate(zip(task.tensor_names(arguments), tensors_in(arguments), strict=True))
    return [
        (i, name, t) for i, (name, t) in named if t.numel() and task.domains.get(name) != "fixed"
    ]


def _floats_to_alter(task: Task, arguments: Arguments) -> list[tuple[int, str, Tensor]]:
    """The first float tensors, and a new choice of the others each time."""
    floats = [found for found in _alterable(task, arguments) if found[2].is_floating_point()]
    if task.has_large_weights:  # Each verdict has other weights at each shape.
        places = task.weight_places(arguments)
        weights = [found for found in floats if found[0] in places]
        floats = [found for found in floats if found[0] not in places]
        floats += _random.sample(weights, min(len(weights), _LARGE_WEIGHTS_ALTERED))
    first, others = floats[:_ALWAYS_ALTERED], floats[_ALWAYS_ALTERED:]
    return first + _random.sample(others, min(len(others), _SOMETIMES_ALTERED))


def _back_in_pattern(task: Task, index: int, name: str, tensor: Tensor) -> Transform:
    pattern = str(task.domains.get(name))
    if pattern not in PATTERNS:
        return []
    if not can_have(pattern, tensor):
        raise UsageError(
            f'DOMAIN in task.py calls `{name}` "{pattern}", but its shape is {list(tensor.shape)}.'
        )
    return [(index, pattern, 0.0)]


def _is_positive(tensor: Tensor) -> bool:
    """Whether it has no negative value, so that no scaling would give it mixed signs."""
    return tensor.numel() > 1 and _ends(tensor)[0] >= 0


def stays_inside(task: Task, name: str, tensor: Tensor, factor: float = 1.0) -> bool:
    """Whether its values, times `factor`, lie in the range that the task's DOMAIN gives it."""
    domain = task.domains.get(name)
    if not isinstance(domain, tuple):
        return True
    return all(domain[0] <= factor * end <= domain[1] for end in _ends(tensor))


def _ends(tensor: Tensor) -> list[float]:
    # PyTorch has no arithmetic on 8-bit floats.
    return [*map(float, (tensor.float() if tensor.element_size() == 1 else tensor).aminmax())]
