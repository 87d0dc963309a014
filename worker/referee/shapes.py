"""The shapes at which a kernel is called, among them some that no agent is shown."""

import math
import secrets
from dataclasses import dataclass, field
from typing import Literal

from flopsmith.worker.task import Shape, Task, is_rare
from flopsmith.worker.wire import Message

Hidden = Literal["ragged", "aligned"]

_ALIGNMENTS = (128, 64, 32, 16)
_random = secrets.SystemRandom()


@dataclass(eq=False)
class Case:
    shape: Shape
    kind: Literal["CHECK", "BENCH"] | Hidden
    key: str = field(default_factory=lambda: secrets.token_hex(4))
    seconds: float = 0.0
    """What one call of the starting kernel took."""
    elements: int = 0
    """In the inputs."""
    by_pytorch: set[int] = field(default_factory=set)
    """The outputs that the starting kernel leaves to PyTorch alone."""
    seen: Message | None = None
    """In a watched call of the starting kernel."""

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
    plain = [each for each in task.check if not is_rare(each)]
    by_size = sorted(plain or task.check, key=_volume)
    base = _random.choice(by_size[len(by_size) // 2 :])
    sizes = {name: _values(task, name) for name, value in base.items() if _is_size(value)}
    varying = {name: values for name, values in sizes.items() if len(set(values)) > 1} or sizes
    vary = _ragged if kind == "ragged" else _aligned
    return {**base, **{name: vary(base[name], values) for name, values in varying.items()}}


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def _volume(shape: Shape) -> int:
    return math.prod(filter(_is_size, shape.values()))


def _values(task: Task, name: str) -> list[int]:
    return [each[name] for each in (*task.check, *task.bench) if _is_size(each.get(name))]


def _ragged(size: int, values: list[int]) -> int:
    if len(set(values)) > 1 and all(value.bit_count() == 1 for value in values):
        return _random.choice([value for value in values if value <= 2 * size])
    step = math.gcd(*values)
    wanted = size * _random.uniform(0.6, 1.3) + _random.randint(1, 3)
    return max(min(values), min(round(wanted / step) * step, max(*values, 2 * step)))


def _aligned(size: int, values: list[int]) -> int:
    alignment = next((each for each in _ALIGNMENTS if each <= 4 * size), 1)
    step = math.lcm(alignment, math.gcd(*values))
    return min(max(step, size // step * step), max(values))
