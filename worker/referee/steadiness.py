"""Finds out whether an original has one answer for given inputs. Only then is it a standard."""

import random
import time
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.worker.referee.oracle import OriginalFailed, OriginalRunner, expect
from flopsmith.worker.runtime.compare import Error, Inexact, near
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import (
    Arguments,
    copy_of,
    flat,
    largest_float,
    map_tensors,
    sample,
    tensors_in,
)

_FEWEST_CONFIGS = 3
_BEYOND_ROUNDING = 4.0
"""Times the largest error that a verdict allows."""
_BEYOND_ATOMICS = 0.01
"""Of the largest value. Atomics add in another order each time."""
_JITTER = 0.25
_BEYOND_CANCELLATION = 2.0**-8
"""Of the change that `_JITTER` makes: about what inputs that are off by 0.05% would make."""


def random_state() -> object:
    """Changes whenever PyTorch, NumPy or Python draws a random number."""
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    _, keys, position, *_ = np.random.get_state()
    on_cpu = torch.get_rng_state().numpy().tobytes()
    return on_cpu, on_gpu, np.asarray(keys).tobytes(), position, random.getstate()


def is_empty(expected: Expected) -> bool:
    return not any(result.numel() for result in _results(expected))


def is_emptied(inputs: object, results: list[Tensor]) -> bool:
    """Whether all results are empty although no input is."""
    has_data = all(tensor.numel() for tensor in tensors_in(inputs))
    return has_data and bool(results) and not any(result.numel() for result in results)


def shortcuts(expected: Expected, other: Expected) -> list[str]:
    """The answers that pass without a look at the inputs. `other` is from another draw."""
    earlier = _results(other)
    answers = {
        "an output of zeros": [torch.zeros_like(result) for result in earlier],
        "a constant output": [torch.zeros_like(r).copy_(r.double().nanmean()) for r in earlier],
        "the same output for any input": earlier,
    }
    passing = []
    for name, answer in answers.items():
        with suppress(Refused):
            expected.judge(answer)
            passing.append(name)
    return passing


def may_hide_strays(expected: Expected) -> bool:
    """Whether a stray read might not show. It does as a new NaN, but not among integers."""
    are_floats = all(one.reference.is_floating_point() for one in expected.standards)
    return not (are_floats and expected.finite)


def are_alike(one: Expected, other: Expected) -> bool:
    """Whether they differ by no more than rounding or atomics would make `one` differ."""
    return _is_near(one, _results(other), _BEYOND_ATOMICS)


def require_repeatable(task: Task, arguments: Arguments, expected: Expected) -> None:
    """Refuses a random result, which a verdict would allow for as the original's own error."""
    if not are_alike(expect(task, arguments, own_error=False), expected):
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
            expected, knows_rounding = expect(task, arguments), True
        if not _is_near(expected, results):
            raise OriginalFailed("its result depends on which autotune config is chosen")


def reads_out_of_bounds(original: OriginalRunner, arguments: Arguments, expected: Expected) -> bool:
    """Whether a result with NaNs changes when the guard bands hold none."""
    if expected.finite:
        return False
    results = original.run(arguments, config=0, zero_bands=True).results
    return not _is_near(expected, results, _BEYOND_ATOMICS)


def judge_example_floats(
    task: Task, arguments: Arguments, expected: Expected, results: list[Tensor]
) -> Error:
    """Raises `Refused`, as `expected.judge` does, unless `results` are off by rounding alone.

    An example's own floats may cancel, as in the norm of a constant row. The result is then near
    zero, and no scale for an error. How far it moves when the inputs do is one.
    """

    def jitter(tensor: Tensor) -> Tensor:
        moved = copy_of(tensor)
        if tensor.is_floating_point():
            values = flat(moved).double()
            flat(moved).copy_(values * (1 - _JITTER * torch.rand_like(values)))
        return moved

    with suppress(Inexact):
        return expected.judge(results)
    try:
        jittered = expect(task, map_tensors(jitter, arguments), own_error=False)
        others = [*jittered.standards, *jittered.floats]
    except Exception:
        others = []
    kept, standards = list(results), [*expected.standards, *expected.floats][: len(results)]
    for at, (standard, other) in enumerate(zip(standards, others, strict=False)):
        want = standard.reference
        if want.is_floating_point() and want.shape == other.reference.shape:
            change = (want.double() - other.reference.double()).abs().nan_to_num(0, 0, 0)
            # A low quantile, since mask values such as -1e9 move by far more than the rest.
            change = sample(change[change > 0], 0, 2**16)
            gap = _BEYOND_CANCELLATION * float(change.quantile(0.25)) if len(change) else 0.0
            kept[at] = want if near([results[at]], [want], [gap]) else results[at]
    return expected.judge(kept)


def _results(expected: Expected) -> list[Tensor]:
    return [standard.reference for standard in expected.standards]


def _is_near(expected: Expected, results: list[Tensor], share: float = 0.0) -> bool:
    gaps = [
        max(_BEYOND_ROUNDING * standard.largest_gap(), share * largest_float(standard.reference))
        for standard in expected.standards
    ]
    return near(results, _results(expected), gaps)
