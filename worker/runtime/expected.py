"""Runs a reference, as written and in float64, and holds a call's results to what it gives."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.calls import options_of
from flopsmith.worker.runtime.compare import Error, Inexact, Standard, Tolerance
from flopsmith.worker.runtime.float64 import in_float64
from flopsmith.worker.tensors import (
    Arguments,
    copy_of,
    flat,
    is_finite,
    map_tensors,
    same_bytes,
    sample,
    structure,
    tensors_in,
    views_of,
)

_ORIGINALS_FP32_EPS = 2.0**-18
"""An original's own error is unknown, and fp32 sums in another order differ by this much."""
_NUDGED_SHARE = 0.25
POOLS = (8, 32)
"""How many draws are judged as one, if a small output fails alone."""


class Outcome(NamedTuple):
    """Of a reference: its outputs, followed by the input tensors that it changed."""

    structure: str
    results: list[Tensor]
    mutated: list[int]
    in_place: list[int]
    """The outputs that are such an input, or a view of one."""


@dataclass(frozen=True)
class Expected:
    """The reference's outputs, followed by the inputs that it changed in place."""

    structure: str
    standards: list[Standard]
    mutated: list[int]
    in_place: list[int]
    skips_small: bool = False

    @property
    def finite(self) -> bool:
        return all(is_finite(standard.reference) for standard in self.standards)

    @property
    def has_float64(self) -> bool:
        floats = (one for one in self.standards if one.reference.is_floating_point())
        return all(one.exact is not None and not one.least_eps for one in floats)

    @property
    def has_small(self) -> bool:
        return any(standard.is_small for standard in self.standards)

    def large_only(self) -> "Expected":
        """What one draw can settle."""
        return replace(self, skips_small=True)

    def judge(self, results: list[Tensor]) -> Error:
        if len(results) != len(self.standards):
            raise Refused("mismatch", f"{len(results)} results, not {len(self.standards)}")
        error = Error()
        for index, (standard, result) in enumerate(zip(self.standards, results, strict=True)):
            if not (self.skips_small and standard.is_small):
                error = error.worst(standard.judge(result, self._name(index)))
        return error

    def sampled(self, seed: int, count: int) -> "Expected":
        def thin(standard: Standard) -> Standard:
            exact = None if standard.exact is None else sample(standard.exact, seed, count)
            return replace(standard, reference=sample(standard.reference, seed, count), exact=exact)

        return replace(self, standards=[thin(standard) for standard in self.standards])

    def _name(self, index: int) -> str:
        outputs = len(self.standards) - len(self.mutated)
        if index >= outputs:
            return f"input tensor {self.mutated[index - outputs]}, which the task changes in place,"
        return "the output" if outputs == 1 else f"output {index}"


Draw = tuple[Expected, list[Tensor]]
"""What a call on one draw of inputs should give, and what it gave."""


def expected_of_pytorch(
    reference: Callable[..., Any],
    arguments: Arguments,
    tolerance: Tolerance | None,
    tf32: bool,
    own_error: bool = True,
) -> Expected:
    """With `own_error`, a run in float64 shows it. For a user's original, a nudged run may."""
    outcome, how = _as_written(reference, arguments), options_of(arguments)
    # In float64 it would draw other random numbers, and the difference would pass as its error.
    can_widen = own_error and "seed" not in how
    wide = in_float64(reference, arguments) if can_widen else None
    exact = results_of(*wide, outcome.mutated) if wide else []
    if exact or tolerance or not (how and own_error):
        return _expected(outcome, exact, tolerance, tf32, 0.0)
    nudged = _on_nudged(partial(_as_written, reference), arguments)
    return _expected(outcome, nudged, tolerance, tf32, _ORIGINALS_FP32_EPS)


def expected_of_triton(
    run: Callable[[Arguments], Outcome],
    arguments: Arguments,
    tolerance: Tolerance | None,
    tf32: bool,
    nudged: bool,
) -> Expected:
    """With `nudged`, a second run shows the original's own error."""
    outcome = run(arguments)
    exact = _on_nudged(run, arguments) if nudged and not tolerance else []
    return _expected(outcome, exact, tolerance, tf32, _ORIGINALS_FP32_EPS)


def judge_draws(first: Draw, draw_again: Callable[[], Draw], pools: Sequence[int] = POOLS) -> Error:
    """Raises `Refused`. Small outputs that fail are judged again, in a pool of several draws."""
    expected, results = first
    try:
        return expected.judge(results)
    except Inexact:
        if not expected.has_small:
            raise
        expected.large_only().judge(results)
        for size in pools:
            draws = [first, *(draw_again() for _ in range(size - 1))]
            if all(_layouts(got) == _layouts(results) for _, got in draws):
                by_output = zip(*(got for _, got in draws), strict=True)
                stacked = [torch.stack(outputs) for outputs in by_output]
                with suppress(Inexact):
                    return pooled([wanted for wanted, _ in draws]).judge(stacked)
        raise


def _layouts(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _expected(
    outcome: Outcome, exact: list[Tensor], tolerance: Tolerance | None, tf32: bool, least_eps: float
) -> Expected:
    if [tensor.shape for tensor in exact] != [tensor.shape for tensor in outcome.results]:
        exact = []
    standards = [
        Standard(result, exact[index] if exact else None, tolerance, tf32, least_eps)
        for index, result in enumerate(outcome.results)
    ]
    return Expected(outcome.structure, standards, outcome.mutated, outcome.in_place)


def pooled(draws: list[Expected]) -> Expected:
    """Several draws at one shape, as if they were one output."""

    def stack(standards: tuple[Standard, ...]) -> Standard:
        exact = [standard.exact for standard in standards if standard.exact is not None]
        return replace(
            standards[0],
            reference=torch.stack([standard.reference for standard in standards]),
            exact=torch.stack(exact) if len(exact) == len(standards) else None,
        )

    by_output = zip(*(draw.standards for draw in draws), strict=True)
    return replace(draws[0], standards=[stack(standards) for standards in by_output])


def results_of(result: Any, inputs: Arguments, mutated: list[int]) -> list[Tensor]:
    return [*tensors_in(result), *(tensors_in(inputs)[index] for index in mutated)]


def _as_written(reference: Callable[..., Any], arguments: Arguments) -> Outcome:
    inputs = map_tensors(copy_of, arguments)
    live, given = tensors_in(inputs), tensors_in(arguments)
    versions = [tensor._version for tensor in live]
    result = reference(*inputs)
    # Batch norm changes its running statistics without raising their version.
    mutated = [
        index
        for index, tensor in enumerate(live)
        if tensor._version != versions[index] or not same_bytes(tensor, given[index])
    ]
    in_place = views_of([live[index] for index in mutated], tensors_in(result))
    return Outcome(structure(result), results_of(result, inputs, mutated), mutated, in_place)


def _on_nudged(run: Callable[[Arguments], Outcome], arguments: Arguments) -> list[Tensor]:
    """Triton code cannot be run in float64. What a rounding of its inputs does to it stands in."""

    def nudge(tensor: Tensor) -> Tensor:
        nudged = copy_of(tensor)
        if tensor.is_floating_point() and tensor.element_size() > 1:
            values = flat(nudged)
            chosen = torch.rand_like(values, dtype=torch.float32) < _NUDGED_SHARE
            towards = torch.where(torch.rand_like(values) < 0.5, values * 2, values / 2)
            # Whole numbers may be counts or flags, and were not rounded.
            chosen &= values != values.round()
            values.copy_(torch.where(chosen, values.nextafter(towards), values))
        return nudged

    try:
        return run(map_tensors(nudge, arguments)).results
    except Exception:
        return []
