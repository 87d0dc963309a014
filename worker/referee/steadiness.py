"""Finds out whether an original has one answer for given inputs. Only then is it a standard."""

from contextlib import suppress

from torch import Tensor

from flopsmith.worker.referee.compare import Inexact, near
from flopsmith.worker.referee.oracle import Expected, expect
from flopsmith.worker.referee.original import OriginalFailed, OriginalRunner
from flopsmith.worker.refusal import Refused
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments

_INTERPRETED_CONFIGS = 3
_BEYOND_ROUNDING = 4.0
"""Times the largest error that a verdict allows."""


def require_repeatable(task: Task, arguments: Arguments, expected: Expected) -> None:
    """For results that may hold stray memory. Among integers, no NaN gives that away."""
    if expected.finite and all(each.reference.is_floating_point() for each in expected.standards):
        return
    again = expect(task, arguments, nudged=False)
    try:
        for standard, result in zip(expected.standards, again.standards, strict=True):
            with suppress(Inexact):  # Rounding is for a verdict to weigh.
                standard.judge(result.reference, "a result")
    except (Refused, ValueError):
        raise OriginalFailed(
            "it gives different results for the same inputs, as when it reads out of bounds "
            "or leaves integers unwritten"
        ) from None


def require_configs_agree(
    task: Task, original: OriginalRunner, arguments: Arguments, expected: Expected
) -> None:
    """`expected` is from the latest call, with config 0. A tile may suit the example alone."""
    count = original.configs if original.on_gpu else min(original.configs, _INTERPRETED_CONFIGS)
    knows_rounding = False
    for number in range(1, count):
        results = original.run(arguments, config=number).results
        if not (knows_rounding or _is_near(expected, results)):
            expected, knows_rounding = expect(task, arguments, nudged=True), True
        if not _is_near(expected, results):
            raise OriginalFailed("its result depends on which autotune config is chosen")


def reads_out_of_bounds(original: OriginalRunner, arguments: Arguments, expected: Expected) -> bool:
    """Whether NaNs in `expected` came from the guard bands, and not from the tensors."""
    if expected.finite:
        return False
    results = original.run(arguments, config=0, zero_bands=True).results
    return sum(map(_nans, results)) < sum(_nans(each.reference) for each in expected.standards)


def _nans(tensor: Tensor) -> int:
    return int(tensor.float().isnan().count_nonzero())


def _is_near(expected: Expected, results: list[Tensor]) -> bool:
    gaps = [_BEYOND_ROUNDING * each.largest_gap() for each in expected.standards]
    return near(results, [each.reference for each in expected.standards], gaps)
