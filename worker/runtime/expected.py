"""Runs a reference, as written and in float64, and holds a call's results to what it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.backward import upstream_places
from flopsmith.worker.runtime.calls import options_of
from flopsmith.worker.runtime.compare import Error, Inexact, Standard, Tolerance
from flopsmith.worker.runtime.float64 import in_float64
from flopsmith.worker.runtime.rounding import (
    Rounding,
    RoundingMode,
    RoundingTrace,
    neighbouring_inputs,
)
from flopsmith.worker.tensors import (
    Arguments,
    copy_of,
    dtype_name,
    flat,
    floats_in,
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
_MOST_POOLED_ELEMENTS = 2**22
POOLS = (8, 32)
"""How many draws are judged as one, if a small output fails alone."""


class Outcome(NamedTuple):
    """Of a reference: its outputs, followed by the input tensors that it changed."""

    structure: str
    results: list[Tensor]
    mutated: list[int]
    in_place: list[int]
    """The outputs that are such an input, or a view of one."""
    floats: Sequence[list[float]] = ()
    """The Python floats that it returned."""


class Leaf(NamedTuple):
    """An input tensor that needs a gradient."""

    name: str
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Expected:
    """The reference's outputs, followed by the inputs that it changed in place."""

    structure: str
    standards: list[Standard]
    mutated: list[int]
    in_place: list[int]
    skips_small: bool = False
    floats: Sequence[Standard] = ()
    """For the Python floats that it returned."""
    gradients: tuple[Leaf, ...] = ()
    """The inputs whose gradients are the last of the outputs, if that is known."""
    settle: Callable[[list[Tensor]], "Expected"] | None = None
    """Where a kernel may choose among near ties: what is due, given its results."""

    @property
    def finite(self) -> bool:
        return all(is_finite(standard.reference) for standard in self.standards)

    @property
    def nbytes(self) -> int:
        return sum(standard.reference.nbytes for standard in self.standards)

    @property
    def has_float64(self) -> bool:
        floats = (one for one in self.standards if one.reference.is_floating_point())
        return all(one.exact is not None and not one.least_eps for one in floats)

    @property
    def has_small(self) -> bool:
        return any(standard.is_small for standard in self.standards)

    def given(self, results: list[Tensor]) -> "Expected":
        """Raises `Refused` for choices that no near tie explains."""
        due = self.settle(results) if self.settle else self
        return replace(self, standards=due.standards, floats=due.floats, settle=None)

    def knowing(self, nearby: "Expected") -> "Expected":
        """With the reference's own error on inputs that differ from these only by rounding."""
        pairs = zip(self.standards, nearby.standards, strict=True)
        return replace(self, standards=[mine.knowing(other) for mine, other in pairs])

    def large_only(self) -> "Expected":
        """What one draw can settle."""
        return replace(self, skips_small=True)

    def judge(self, results: list[Tensor]) -> Error:
        """The call's Python floats may follow its tensors, `as_tensors`."""
        if self.settle:
            return self.given(results).judge(results)
        standards = [*self.standards, *self.floats]
        if len(results) not in (len(self.standards), len(standards)):
            raise Refused("mismatch", f"{len(results)} results, not {len(self.standards)}")
        error = Error()
        for index, (standard, result) in enumerate(zip(standards, results, strict=False)):
            if not (self.skips_small and standard.is_small and result.is_floating_point()):
                error = error.worst(standard.judge(result, self._name(index)))
        return error

    def sampled(self, seed: int, count: int) -> "Expected":
        def thin(standard: Standard) -> Standard:
            exact = None if standard.exact is None else sample(standard.exact, seed, count)
            return standard.holding(sample(standard.reference, seed, count), exact)

        settle = self.settle and (lambda results: self.given(results).sampled(seed, count))
        return replace(self, standards=[*map(thin, self.standards)], floats=(), settle=settle)

    def _name(self, index: int) -> str:
        if index >= len(self.standards):
            return f"Python float {index - len(self.standards)} of the result"
        outputs = len(self.standards) - len(self.mutated)
        if index >= outputs:
            return f"input tensor {self.mutated[index - outputs]}, which the task changes in place,"
        if leaf := self.leaf_of(index):
            return f"the gradient of `{leaf.name}`"
        return "the output" if outputs - len(self.gradients) == 1 else f"output {index}"

    def leaf_of(self, output: int) -> Leaf | None:
        """The input whose gradient that output is."""
        first = len(self.standards) - len(self.mutated) - len(self.gradients)
        return dict(enumerate(self.gradients, first)).get(output)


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
    # A task that declares a tolerance has said how a reference that refuses float64 is to count.
    wide = in_float64(reference, arguments, may_disguise=not tolerance) if can_widen else None
    exact = wide and outcome._replace(
        results=results_of(*wide, outcome.mutated), floats=floats_in(wide[0])
    )
    run, least_eps = partial(_as_written, reference), 0.0
    if how and own_error and not (exact or tolerance):
        exact, least_eps = _on_nudged(run, arguments), _ORIGINALS_FP32_EPS
    expected = _expected(outcome, exact, arguments, tolerance, tf32, least_eps)
    return _with_rounding(expected, _rounded_in(run, arguments, outcome), run, arguments)


def expected_of_triton(
    run: Callable[[Arguments], Outcome],
    arguments: Arguments,
    tolerance: Tolerance | None,
    tf32: bool,
    nudged: bool,
    rounded: Mapping[str, RoundingMode] | None = None,
) -> Expected:
    """With `nudged`, a second run shows the original's own error. `rounded` is by dtype."""
    outcome = run(arguments)
    exact = _on_nudged(run, arguments) if nudged and not tolerance else None
    expected = _expected(outcome, exact, arguments, tolerance, tf32, _ORIGINALS_FP32_EPS)
    modes = [(rounded or {}).get(dtype_name(result.dtype)) for result in outcome.results]
    return _with_rounding(expected, modes, run, arguments)


def judge_draws(first: Draw, draw_again: Callable[[], Draw], pools: Sequence[int] = POOLS) -> Error:
    """Raises `Refused`. Small outputs that fail are judged again, in a pool of several draws."""
    expected, results = first
    try:
        return expected.judge(results)
    except Inexact:
        if not (expected.has_small or expected.floats):
            raise
        expected.large_only().judge(results)
        for size in pools:
            draws = [_without_huge(first), *(_without_huge(draw_again()) for _ in range(size - 1))]
            if all(_layouts(got) == _layouts(draws[0][1]) for _, got in draws):
                by_output = zip(*(got for _, got in draws), strict=True)
                stacked = [torch.stack(outputs) for outputs in by_output]
                with suppress(Inexact):
                    return pooled([wanted for wanted, _ in draws]).judge(stacked)
        raise


def _without_huge(draw: Draw) -> Draw:
    """Judges and empties the outputs of which a pool would not fit a card."""
    expected, results = draw[0].given(draw[1]), list(draw[1])
    standards = list(expected.standards)
    for at, (standard, result) in enumerate(zip(expected.standards, results, strict=False)):
        if standard.reference.numel() > _MOST_POOLED_ELEMENTS:
            standard.judge(result, expected._name(at))
            results[at] = result.new_empty(0)
            standards[at] = standard.holding(results[at], results[at])
    return replace(expected, standards=standards), results


def _layouts(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _expected(
    outcome: Outcome,
    exact: Outcome | None,
    arguments: Arguments,
    tolerance: Tolerance | None,
    tf32: bool,
    least_eps: float,
) -> Expected:
    def standards(results: list[Tensor], better: list[Tensor]) -> list[Standard]:
        fits = [tensor.shape for tensor in better] == [tensor.shape for tensor in results]
        return [
            Standard(result, better[index] if fits else None, tolerance, tf32, least_eps)
            for index, result in enumerate(results)
        ]

    of_tensors = standards(outcome.results, exact.results if exact else [])
    dtypes = {tensor.dtype for tensor in tensors_in([arguments, outcome.results])}
    floats = [
        replace(standard, computed_in=_computed_in(standard.reference, dtypes))
        for standard in standards(
            as_tensors(outcome.floats), as_tensors(exact.floats if exact else [])
        )
    ]
    return Expected(outcome.structure, of_tensors, outcome.mutated, outcome.in_place, floats=floats)


def as_tensors(floats: Sequence[list[float]]) -> list[Tensor]:
    return [torch.tensor(group, dtype=torch.float64, device="cpu") for group in floats]


def _computed_in(floats: Tensor, dtypes: set[torch.dtype]) -> torch.dtype:
    """A 16-bit dtype of the call's that holds them exactly. Else fp32, unless the call is fp64."""
    for dtype in (torch.bfloat16, torch.float16):
        if dtype in dtypes and torch.equal(floats.to(dtype).double(), floats):
            return dtype
    is_double = {dtype for dtype in dtypes if dtype.is_floating_point} == {torch.float64}
    return torch.float64 if is_double else torch.float32


def _rounded_in(
    run: Callable[[Arguments], Outcome], arguments: Arguments, outcome: Outcome
) -> list[RoundingMode | None]:
    """How PyTorch code rounds each of its results that holds integers."""
    if all(result.is_floating_point() or result.dtype == torch.bool for result in outcome.results):
        return [None] * len(outcome.results)
    with RoundingTrace() as trace:
        results = run(arguments).results
    return [None if result.is_floating_point() else trace.mode_of(result) for result in results]


def _with_rounding(
    expected: Expected,
    modes: list[RoundingMode | None],
    run: Callable[[Arguments], Outcome],
    arguments: Arguments,
) -> Expected:
    def neighbours(index: int) -> Iterator[Tensor]:
        standard = expected.standards[index]
        for inputs in neighbouring_inputs(arguments, standard.tf32):
            try:
                result = run(inputs).results[index]
            except Exception:
                return
            if result.shape == standard.reference.shape:
                yield result

    standards = list(expected.standards)
    for index, (standard, mode) in enumerate(zip(expected.standards, modes, strict=False)):
        is_fp8 = standard.reference.is_floating_point() and standard.reference.element_size() == 1
        if mode or is_fp8:
            rounding = Rounding(mode or "nearest", partial(neighbours, index))
            standards[index] = replace(standard, rounding=rounding)
    return replace(expected, standards=standards)


def pooled(draws: list[Expected]) -> Expected:
    """Several draws at one shape, as if they were one output."""

    def stack(standards: tuple[Standard, ...]) -> Standard:
        exact = [standard.exact for standard in standards if standard.exact is not None]
        return standards[0].holding(
            torch.stack([standard.reference for standard in standards]),
            torch.stack(exact) if len(exact) == len(standards) else None,
        )

    by_output = zip(*(draw.standards for draw in draws), strict=True)
    by_float = zip(*(draw.floats for draw in draws), strict=True)
    return replace(draws[0], standards=[*map(stack, by_output)], floats=[*map(stack, by_float)])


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
        if index not in upstream_places(arguments)
    ]
    in_place = views_of([live[index] for index in mutated], tensors_in(result))
    results = results_of(result, inputs, mutated)
    return Outcome(structure(result), results, mutated, in_place, floats_in(result))


def _on_nudged(run: Callable[[Arguments], Outcome], arguments: Arguments) -> Outcome | None:
    """Triton code cannot be run in float64. What a rounding of its inputs does to it stands in."""
    try:
        return run(map_tensors(nudge, arguments))
    except Exception:
        return None


def nudge(tensor: Tensor) -> Tensor:
    """A copy in which some floats have moved by one rounding step."""
    nudged = copy_of(tensor)
    if tensor.is_floating_point() and tensor.element_size() > 1:
        values = flat(nudged)
        chosen = torch.rand_like(values, dtype=torch.float32) < _NUDGED_SHARE
        towards = torch.where(torch.rand_like(values) < 0.5, values * 2, values / 2)
        # Whole numbers may be counts or flags, and were not rounded.
        chosen &= values != values.round()
        values.copy_(torch.where(chosen, values.nextafter(towards), values))
    return nudged
