"""A task: what to compute, on which inputs, and how exactly."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from flopsmith.protocol.objective import Mode
from flopsmith.protocol.referee import size_range
from flopsmith.worker.capture.example_data import ExampleData, put_into
from flopsmith.worker.runtime.calls import draw_inputs, names_in, options_of
from flopsmith.worker.runtime.compare import Tolerance
from flopsmith.worker.runtime.expected import Outcome
from flopsmith.worker.runtime.rounding import RoundingMode
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.training import UPSTREAM, without_gradients

Shape = dict[str, Any]
Domain = tuple[float, float] | str
"""A range, "fixed", or one of `PATTERNS`."""
EXAMPLE_KEYS = ("example_call", "fresh_floats", "same_tensor")
"""Of a shape in EXAMPLE_CALLS: they are no arguments of `make_inputs`."""


def free_sizes(shape: Shape) -> dict[str, tuple[int, int]]:
    """The sizes that a shape gives as a range, with their ends."""
    return {name: ends for name, value in shape.items() if (ends := size_range(value))}


def index_of_largest(shape: Shape, bench: list[Shape]) -> int | None:
    """Where the upper end of a range stands among the timed shapes."""
    largest = shape | {name: high for name, (_, high) in free_sizes(shape).items()}
    plain = [without_gradients(timed) for timed in bench]
    return plain.index(wanted) if (wanted := without_gradients(largest)) in plain else None


def is_rare(shape: Shape) -> bool:
    """Whether its data has values from an example that no draw gives, such as NaNs or a mask's."""
    return bool(shape.get("rare"))


def has_example_floats(shape: Shape) -> bool:
    """Whether its float tensors hold an example's values, and so are the same in every draw."""
    return "example_call" in shape and not shape.get("fresh_floats")


@dataclass(frozen=True)
class Original:
    """The user's own module, for a task whose calls are described."""

    source: str
    module: str | None


@dataclass(frozen=True)
class Task:
    """An imported task.py."""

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
    rounded: Mapping[str, RoundingMode] = field(default_factory=dict)
    """The integer dtypes that a Triton original makes by rounding floats."""
    library_calls: bool = False
    """PyTorch's operators may stay beside a candidate's kernels."""
    original: Original | None = None
    run_original: Callable[[Arguments], Outcome] | None = None
    example_calls: list[Shape] = field(default_factory=list)
    """Shapes whose `example_call` names the `example_data` that goes into their tensors."""
    example_data: ExampleData = field(default_factory=dict)
    may_be_constant: bool = False
    """The original has no callers but the task, so one result for all inputs is no flaw."""
    may_shuffle: bool = True
    """False if the original cannot take the shuffled inputs of timed calls."""
    accept: Callable[[Shape, list[Any], list[torch.Tensor], list[torch.Tensor]], Any] | None = None
    """A further check, of a call's arguments, outputs and expected ones. It returns its reason."""
    accept_at: list[Shape] | None = None
    """The shapes for which its tolerance was set, on a GPU. None if it holds anywhere."""
    bench_weights: list[float] = field(default_factory=list)
    """How much each BENCH shape counts in the speedup."""
    ranges: list[Shape] = field(default_factory=list)
    """Shapes with free sizes, all of which the export is to serve."""
    mode: Mode = "forward"
    """In training mode, each BENCH and CHECK shape says whether its call has `gradients`."""
    is_described: bool = False
    """Whether its calls name their function, as those of an original and of training do."""
    finish: Callable[[Arguments, Shape, int], Arguments] | None = None
    """Completes the inputs that were drawn at a shape with a seed, if they have values."""
    is_region: bool = False
    """It is a part of a model, up to a whole layer."""
    near_ties: bool = False
    """The reference returns the indices that its `topk` chooses, and rounding may decide them."""
    weights: list[str] = field(default_factory=list)
    """The parameters of the reference that stay the same from call to call of a model."""
    preparable: dict[str, int] = field(default_factory=dict)
    """Those that a kernel's `prepare` may take, each with its place among the arguments."""
    weight_bytes: int = 0
    """The most that a CHECK shape has in WEIGHTS, or in a described call's module."""

    @property
    def has_large_weights(self) -> bool:
        return self.weight_bytes >= _LARGE_WEIGHT_BYTES

    def draw(self, shape: Shape, seed: int, device: str) -> Arguments:
        data = self.example_data.get(shape.get("example_call", ""))
        sizes = {k: v for k, v in shape.items() if k not in EXAMPLE_KEYS} if data else shape
        arguments = draw_inputs(self.make_inputs, sizes, seed, device)
        if data and device != "meta":
            put_into(arguments, data, patterns_only=not has_example_floats(shape))
            arguments[-1]["same_tensor"] = shape.get("same_tensor", {})
        if self.finish and device != "meta":
            return self.finish(arguments, shape, seed)
        return arguments

    def is_original(self, source: str) -> bool:
        return self.original is not None and self.original.source == source

    def names_of(self, arguments: Arguments) -> list[str]:
        known = names_in(arguments) if self.original else self.names
        if "upstream" in options_of(arguments):
            return [*names_in(arguments), UPSTREAM]
        return [*known, *(f"argument {at}" for at in range(len(known), len(arguments)))]

    def tensor_names(self, arguments: Arguments) -> list[str]:
        named = zip(self.names_of(arguments), arguments, strict=False)
        return [name for name, value in named for _ in tensors_in(value)]

    def weight_places(self, arguments: Arguments) -> list[int]:
        """Among the call's tensors, those of WEIGHTS and those of a described call's module."""
        weights = {*self.weights, *options_of(arguments).get("weights", ())}
        return [at for at, name in enumerate(self.tensor_names(arguments)) if name in weights]

    def bytes_of_weights(self, arguments: Arguments) -> int:
        tensors = tensors_in(arguments)
        return sum(tensors[at].nbytes for at in self.weight_places(arguments))

    def with_weights_counted(self) -> "Task":
        sizes = [0]
        for shape in self.check if self.weights or self.original else ():
            with suppress(Exception):  # Opening the task says what is wrong with it.
                sizes.append(self.bytes_of_weights(self.draw(shape, 0, "meta")))
        return replace(self, weight_bytes=max(sizes))


MAX_SHAPES = 32
_LARGE_WEIGHT_BYTES = 2**24


def most_check_bytes(arguments: Arguments) -> int:
    """For the inputs of a CHECK shape. A module's weights often have one size at every shape."""
    return 2**30 if options_of(arguments).get("weights") else 2**28
