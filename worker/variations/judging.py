"""Compares results on a varied call, where the original may give NaN or amplify its rounding."""

from dataclasses import replace

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.compare import Standard
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.tensors import is_finite, largest_float
from flopsmith.worker.variations.variation import Variation

_FP32_NOISE = 2.0**-16
"""Of the results on ordinary data. Where a result cancels to zero, its rounding does not."""
_GROSS = 0.02
"""Of the largest result."""
_TIMES_OWN_ERROR = {True: 32, False: 4}
"""By whether all inputs are fp32, in which case a kernel's own sums round as they do."""
_TWINS_DIFFER = 0.1


def judge(variation: Variation, expected: Expected, results: list[Tensor], base: Expected) -> None:
    """Raises `Refused`. `base` is what the original gave on the call that was varied."""
    if variation.non_finite == "shown":
        if has_nan(expected) and all(map(is_finite, results)):
            raise Refused("mismatch", "the original's result has NaN, and this one's has none")
        return
    standards, usual = ([*one.standards, *one.floats] for one in (expected, base))
    if len(usual) != len(standards):
        usual = standards
    triples = zip(standards, results, usual, strict=False)
    kept = [_without_excused(variation, *triple) for triple in triples]
    expected.judge([*kept, *results[len(kept) :]])


def has_nan(expected: Expected) -> bool:
    return any(bool(standard.reference.float().isnan().any()) for standard in expected.standards)


def overflows(expected: Expected, base: Expected) -> bool:
    """Whether a result that was finite on ordinary data is not. What follows from it is junk."""
    pairs = zip(expected.standards, base.standards, strict=False)
    return any(is_finite(usual.reference) and not is_finite(now.reference) for now, usual in pairs)


def agree(one: Expected, other: Expected, factors: tuple[float, ...] = (1.0,)) -> bool:
    """Whether two runs of the original give about the same, even in another dtype."""
    if len(one.standards) != len(other.standards):
        return False
    pairs = zip(one.standards, other.standards, strict=True)
    return all(any(_is_near(a.reference, b.reference, f) for f in factors) for a, b in pairs)


def repeats(variation: Variation, expected: Expected, again: Expected) -> bool:
    """Whether a second run of the original would pass as a candidate does, NaN for NaN."""
    results = [standard.reference for standard in again.standards]
    try:
        judge(replace(variation, non_finite="compared"), expected, results, expected)
    except Refused:
        return False
    return True


def _is_near(got: Tensor, want: Tensor, factor: float) -> bool:
    if got.shape != want.shape:
        return False
    mine, other = got.double(), want.double() * factor
    counts = mine.isfinite() | other.isfinite()
    gap = _TWINS_DIFFER * largest_float(other)
    return bool(((mine - other).abs() <= gap)[counts].all())


def _without_excused(
    variation: Variation, standard: Standard, got: Tensor, base: Standard
) -> Tensor:
    """`got`, with the original's value wherever a difference does not count."""
    want = standard.reference
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return got
    if not want.is_floating_point():
        # Steps that lean to no side need no runs of the original to explain them.
        rounding = standard.holding(want, None).rounding
        if rounding is None:
            return want if variation.may_tie else got
        return got if rounding.unexplained(got, want, None).any() else want
    usual = largest_float(base.reference)
    has_fp64_digits = want.dtype == torch.float64 and not want.float().double().equal(want)
    gap = 0.0 if has_fp64_digits and not standard.computed_in else _FP32_NOISE * usual
    if standard.is_small:  # A few values can all be near zero, by chance.
        eps = torch.finfo(standard.computed_in or want.dtype).eps
        gap = max(gap, eps * usual, standard.largest_gap())
    if variation.is_extreme:
        gap = max(gap, _GROSS * largest_float(want), standard.largest_gap())
    if (variation.is_extreme or standard.is_small) and standard.exact is not None:
        floats = [tensor for tensor in variation.call.inputs.values() if tensor.is_float]
        own_error = largest_float(want.double() - standard.exact.double())
        gap = max(gap, _TIMES_OWN_ERROR[all(t.itemsize >= 4 for t in floats)] * own_error)
    mine, other = got.double(), want.double()
    excused = (mine - other).abs() <= gap
    if variation.non_finite != "compared":
        excused |= other.isnan()
        may_overflow = variation.is_extreme or variation.twin or variation.non_finite == "absorbed"
        if may_overflow and not base.reference.float().isinf().any():  # Or it is there by design.
            excused |= other.isinf()
    return torch.where(excused, other, mine).to(got.dtype)
