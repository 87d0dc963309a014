"""Finds out whether an original has one answer for given inputs. Only then is it a standard."""

import time

from torch import Tensor

from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.referee.original import OriginalFailed, OriginalRunner
from flopsmith.worker.runtime.compare import near
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, largest_float

_FEWEST_CONFIGS = 3
_BEYOND_ROUNDING = 4.0
"""Times the largest error that a verdict allows."""
_BEYOND_ATOMICS = 0.01
"""Of the largest value. Atomics add in another order each time."""


def may_hide_stray_memory(expected: Expected) -> bool:
    """A stray read shows as a NaN from the guard bands, but integers cannot show one."""
    are_floats = all(each.reference.is_floating_point() for each in expected.standards)
    return not (are_floats and expected.finite)


def are_alike(one: Expected, other: Expected) -> bool:
    return _is_near(one, [each.reference for each in other.standards], _BEYOND_ATOMICS)


def require_repeatable(task: Task, arguments: Arguments, expected: Expected) -> None:
    """A verdict would take a random result for the original's own error, and allow as much."""
    if not are_alike(expected, expect(task, arguments, nudged=False)):
        raise OriginalFailed(
            "it gives different results for the same inputs, as when it draws a seed of its own, "
            "its programs race, it reads out of bounds or it leaves integers unwritten"
        )


def require_configs_agree(
    task: Task, original: OriginalRunner, arguments: Arguments, expected: Expected, until: float
) -> None:
    """`expected` is with config 0. After the time `until`, a few configs have to be enough."""
    knows_rounding = False
    for number in range(1, original.configs):
        if number >= _FEWEST_CONFIGS and time.monotonic() > until:
            return
        results = original.run(arguments, config=number).results
        if not (knows_rounding or _is_near(expected, results)):
            expected, knows_rounding = expect(task, arguments, nudged=True), True
        if not _is_near(expected, results):
            raise OriginalFailed("its result depends on which autotune config is chosen")


def reads_out_of_bounds(original: OriginalRunner, arguments: Arguments, expected: Expected) -> bool:
    """Whether a result with NaNs changes when the guard bands hold none."""
    if expected.finite:
        return False
    results = original.run(arguments, config=0, zero_bands=True).results
    return not _is_near(expected, results, _BEYOND_ATOMICS)


def _is_near(expected: Expected, results: list[Tensor], share: float = 0.0) -> bool:
    gaps = [
        max(_BEYOND_ROUNDING * each.largest_gap(), share * largest_float(each.reference))
        for each in expected.standards
    ]
    return near(results, [each.reference for each in expected.standards], gaps)
