"""A task: what to compute, on which inputs, and how exactly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flopsmith.worker.formats.example_data import ExampleData, put_into
from flopsmith.worker.runtime.calls import draw_inputs, names_in
from flopsmith.worker.runtime.compare import Tolerance
from flopsmith.worker.runtime.expected import Outcome
from flopsmith.worker.tensors import Arguments

Shape = dict[str, Any]
Domain = tuple[float, float] | str
"""A range, "fixed", or one of `PATTERNS`."""
EXAMPLE_KEYS = ("example_call", "fresh_floats", "same_tensor")
"""Of a shape in EXAMPLE_CALLS: they are no arguments of `make_inputs`."""


def is_rare(shape: Shape) -> bool:
    """Its data has values from an example that no draw gives, such as NaNs or a mask's."""
    return bool(shape.get("rare"))


def has_example_floats(shape: Shape) -> bool:
    """Its float tensors hold an example's values, and so are the same in every draw."""
    return "example_call" in shape and not shape.get("fresh_floats")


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
    example_calls: list[Shape] = field(default_factory=list)
    """Shapes whose `example_call` names the `example_data` that goes into their tensors."""
    example_data: ExampleData = field(default_factory=dict)

    def draw(self, shape: Shape, seed: int, device: str) -> Arguments:
        np.random.seed(seed % 2**32)
        data = self.example_data.get(shape.get("example_call", ""))
        sizes = {k: v for k, v in shape.items() if k not in EXAMPLE_KEYS} if data else shape
        arguments = draw_inputs(self.make_inputs, sizes, seed, device)
        if data and device != "meta":
            put_into(arguments, data, patterns_only=not has_example_floats(shape))
            arguments[-1]["same_tensor"] = shape.get("same_tensor", {})
        return arguments

    def is_original(self, source: str) -> bool:
        return self.original is not None and self.original.source == source

    def names_of(self, arguments: Arguments) -> list[str]:
        known = names_in(arguments) if self.original else self.names
        return [*known, *(f"argument {at}" for at in range(len(known), len(arguments)))]
