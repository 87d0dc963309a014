"""A task: what to compute, on which inputs, and how exactly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flopsmith.worker.runtime.calls import draw_inputs, names_in
from flopsmith.worker.runtime.compare import Tolerance
from flopsmith.worker.runtime.expected import Outcome
from flopsmith.worker.tensors import Arguments

Shape = dict[str, Any]
Domain = tuple[float, float] | str
"""A range, "fixed", or one of `PATTERNS`."""


def is_rare(shape: Shape) -> bool:
    """Its data has values from an example that no draw gives, such as NaNs or a mask's."""
    return bool(shape.get("rare"))


@dataclass(frozen=True)
class Original:
    """The user's own module, for a task whose calls are described."""

    source: str
    module: str | None


@dataclass(frozen=True)
class Task:
    reference: Callable[..., Any] | None
    """None if the original is Triton code, which runs in a runner, through `run_original`."""
    make_inputs: Callable[..., Arguments]
    bench: list[Shape]
    check: list[Shape]
    names: list[str]
    """Of the reference's parameters."""
    tf32: bool = False
    tolerance: Tolerance | None = None
    domains: Mapping[str, Domain] = field(default_factory=dict)
    library_calls: bool = False
    """PyTorch's operators may stay beside a candidate's kernels."""
    original: Original | None = None
    run_original: Callable[[Arguments], Outcome] | None = None

    def draw(self, shape: Shape, seed: int, device: str) -> Arguments:
        np.random.seed(seed % 2**32)
        return draw_inputs(self.make_inputs, shape, seed, device)

    def is_original(self, source: str) -> bool:
        return self.original is not None and self.original.source == source

    def names_of(self, arguments: Arguments) -> list[str]:
        known = names_in(arguments) if self.original else self.names
        return [*known, *(f"argument {at}" for at in range(len(known), len(arguments)))]
