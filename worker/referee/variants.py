"""The ways in which a task's inputs may be altered without leaving its domain."""

import secrets
from collections.abc import Iterator

from torch import Tensor

from flopsmith.worker.errors import UsageError
from flopsmith.worker.patterns import PATTERNS, can_have
from flopsmith.worker.recipe import Recipe
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, flat, tensors_in

_SCALINGS = {"negated": -1.0, "scaled by 50": 50.0, "scaled by 1/50": 0.02}
_LARGER = 4.0
_MOST_SCALED_ALONE = 8
_random = secrets.SystemRandom()


def variants(task: Task, arguments: Arguments) -> Iterator[tuple[str, Recipe]]:
    """One input at a time, each with a phrase that describes it."""
    for index, name, tensor in _alterable(task, arguments):
        if tensor.is_floating_point():
            for phrase, factor in _SCALINGS.items():
                if _stays_inside(task, name, tensor, factor):
                    yield f"with `{name}` {phrase}", [(index, "scale", factor)]
            if _is_positive(tensor) and _stays_inside(task, name, tensor, -1.0):
                restored = _back_in_pattern(task, index, name, tensor)
                yield f"with `{name}` centred on zero", [(index, "centre", 0.0), *restored]


def one_signed(task: Task, arguments: Arguments) -> Iterator[tuple[str, Recipe]]:
    """A maximum that starts from zero is right on mixed signs, however they are scaled."""
    for index, name, tensor in _alterable(task, arguments):
        if tensor.is_floating_point() and _stays_inside(task, name, tensor, -1.0):
            yield f"with `{name}` all negative", [(index, "sign", -1.0)]
            yield f"with `{name}` all positive", [(index, "sign", 1.0)]


def stress_data(task: Task, arguments: Arguments) -> dict[str, Recipe]:
    """Larger and more peaked data, as trained models have, each with a phrase that describes it."""
    floats = [found for found in _alterable(task, arguments) if found[2].is_floating_point()]
    floats.sort(key=lambda found: -found[2].numel())
    larger = [
        (name, (index, "scale", _LARGER))
        for index, name, tensor in floats
        if _stays_inside(task, name, tensor, _LARGER)
    ]
    recipes: dict[str, Recipe] = {}
    for name, step in larger[:_MOST_SCALED_ALONE]:
        recipes.setdefault(f"with `{name}` multiplied by {_LARGER:g}", [step])
    if len(larger) > 1:
        recipes[f"with every float input multiplied by {_LARGER:g}"] = [step for _, step in larger]
    unbounded = [i for i, name, _ in floats if not isinstance(task.domains.get(name), tuple)]
    if unbounded:
        recipes["with heavy tails in every float input"] = [(i, "peak", 0.0) for i in unbounded]
    return recipes


def shuffle(task: Task, arguments: Arguments) -> Recipe:
    """New inputs with like values in other places. Indices stay, if anything else can move."""
    movable = _alterable(task, arguments)
    chosen = [each for each in movable if each[2].is_floating_point()] or movable
    # Or the zeros of a triangular matrix would move in among its values.
    recipe: Recipe = [
        (index, "mirror", 0.0)
        for index, name, tensor in chosen
        if task.domains.get(name) in ("upper", "lower") and can_have("symmetric", tensor)
    ]
    recipe += [(i, "roll", _random.randrange(flat(t).numel())) for i, _, t in chosen]
    # Moving values changes no sum or maximum of all of them, so one input also shrinks a little.
    for index, name, tensor in chosen[:1]:
        factor = _random.uniform(0.75, 1)
        if tensor.is_floating_point() and _stays_inside(task, name, tensor, factor):
            recipe.append((index, "scale", factor))
    return recipe + [step for each in chosen for step in _back_in_pattern(task, *each)]


def tensor_names(task: Task, arguments: Arguments) -> list[str]:
    named = zip(task.names_of(arguments), arguments, strict=False)
    return [name for name, value in named for _ in tensors_in(value)]


def _alterable(task: Task, arguments: Arguments) -> list[tuple[int, str, Tensor]]:
    named = enumerate(zip(tensor_names(task, arguments), tensors_in(arguments), strict=True))
    return [
        (i, name, t) for i, (name, t) in named if t.numel() and task.domains.get(name) != "fixed"
    ]


def _back_in_pattern(task: Task, index: int, name: str, tensor: Tensor) -> Recipe:
    pattern = str(task.domains.get(name))
    if pattern not in PATTERNS:
        return []
    if not can_have(pattern, tensor):
        raise UsageError(
            f'DOMAIN in task.py calls `{name}` "{pattern}", but its shape is {list(tensor.shape)}.'
        )
    return [(index, pattern, 0.0)]


def _is_positive(tensor: Tensor) -> bool:
    """As from `torch.rand`. No scaling gives such a tensor mixed signs."""
    return tensor.numel() > 1 and bool(tensor.float().min() >= 0)


def _stays_inside(task: Task, name: str, tensor: Tensor, factor: float) -> bool:
    domain = task.domains.get(name)
    if not isinstance(domain, tuple):
        return True
    return all(domain[0] <= factor * float(end) <= domain[1] for end in tensor.float().aminmax())
