"""Turns a fault at one large shape into limits on a call's arguments, for all shapes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from flopsmith.protocol.domain import Factor, SizeLimit
from flopsmith.worker.runtime.calls import names_in
from flopsmith.worker.sizes.probes import Fault, Probe, span_of
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.triton_api.offline import MAX_GRID_YZ

SAFE_SPAN = 2_000_000_000
"""Under 2^31 by enough for the masked lanes and the last step of a loop."""

_Powers = dict[str, int]
"""How a number grows: the power of each axis in it."""


def inputs_of(arguments: Arguments) -> dict[int | str, Any]:
    """A described call's arguments and weights, under the names that a `Factor` has for them."""
    how = arguments[-1]
    keys = [*range(len(how["args"])), *how["kwargs"], *(f"self.{w}" for w in how["weights"])]
    return dict(zip(keys, arguments[: len(names_in(arguments))], strict=True))


def limits_on_inputs(arguments: Arguments) -> list[SizeLimit]:
    """For a call that cannot be followed: no tensor that is passed may need 64 bits."""
    return [
        SizeLimit(arguments[-1]["function"], [Factor(key, "span")], SAFE_SPAN)
        for key, value in inputs_of(arguments).items()
        if isinstance(value, Tensor) and value.dim() and not _is_weight(key)
    ]


def limits_for(fault: Fault, at: Probe, doubled: dict[str, Probe]) -> list[SizeLimit]:
    """`doubled` has, by axis, the same call with that axis twice as long."""

    powers = partial(_powers, at, doubled)
    function, amount = at.arguments[-1]["function"], at.amounts[fault.place]
    wanted = powers(lambda probe: probe.amounts.get(fault.place, 0))
    growth = {factor: powers(_measure(factor)) for factor in _factors(at.arguments)}
    # Where several axes make up a grid, rounding one up to whole tiles can double it.
    most = SAFE_SPAN if fault.kind == "offset" else MAX_GRID_YZ // max(min(len(wanted), 2), 1)

    def limit(factors: list[Factor]) -> SizeLimit:
        product = math.prod(_measure(factor)(at) for factor in factors)
        return SizeLimit(function, factors, most * product // amount)

    spans = [
        [factor]
        for key, value in inputs_of(at.arguments).items()
        if fault.kind == "offset" and isinstance(value, Tensor) and span_of(value) <= amount
        if powers(_measure(factor := Factor(key, "span"))) == wanted
    ]
    # The two sides of a square matrix are one axis here, and either may be the one that counts.
    sides = [f for f, own in growth.items() if _is_side_of_a_square(f, own, growth)]
    products = [_product(wanted, growth, first) for first in sides]
    found = [*(spans or [_product(wanted, growth, None)]), *products]
    return [limit(factors) for factors in found if factors] or limits_on_inputs(at.arguments)


def limit_of_axis(axis: str, at: Probe, doubled: dict[str, Probe]) -> list[SizeLimit]:
    """No longer than it is in that call, if some argument shows its length."""
    growth = {factor: _powers(at, doubled, _measure(factor)) for factor in _factors(at.arguments)}
    return [
        SizeLimit(at.arguments[-1]["function"], [factor], _measure(factor)(at))
        for factor in _product({axis: 1}, growth, None)
    ]


def _powers(at: Probe, doubled: dict[str, Probe], measure: Callable[[Probe], int]) -> _Powers:
    ratios = {axis: measure(probe) / max(measure(at), 1) for axis, probe in doubled.items()}
    return {axis: round(math.log2(ratio)) for axis, ratio in ratios.items() if ratio > 2**0.5}


def _product(wanted: _Powers, growth: dict[Factor, _Powers], first: Factor | None) -> list[Factor]:
    """Factors that together grow as `wanted`, or as much of it as can be had."""
    factors, left = [], wanted
    for factor in [*filter(None, [first]), *growth]:
        own = growth[factor]
        while own and all(left.get(axis, 0) >= power for axis, power in own.items()):
            left = {axis: power - own.get(axis, 0) for axis, power in left.items()}
            factors.append(factor)
    return factors


def _is_side_of_a_square(factor: Factor, own: _Powers, growth: dict[Factor, _Powers]) -> bool:
    whole = growth.get(Factor(factor.argument, "sizes"), {})
    return sum(own.values()) == 1 and whole.get(min(own), 0) > 1


def tightest(limits: list[SizeLimit]) -> list[SizeLimit]:
    """One limit for each product."""
    found: dict[object, SizeLimit] = {}
    for limit in limits:
        key = (limit.function, *limit.factors)
        found[key] = min(limit, found.get(key, limit), key=lambda known: known.most)
    return list(found.values())


def _is_weight(key: int | str) -> bool:
    return isinstance(key, str) and key.startswith("self.")


def _factors(arguments: Arguments) -> Iterator[Factor]:
    """The sizes that a guard can read, the widest first.

    Axes count from the end, and the first stands for all leading ones, so any rank has them.
    """
    inputs = inputs_of(arguments)
    for key, value in inputs.items():
        for stop in range(value.dim() if isinstance(value, Tensor) else 0):
            yield Factor(key, "sizes", None, -stop or None)
        for axis in range(1 - value.dim(), 0) if isinstance(value, Tensor) else ():
            yield Factor(key, "sizes", axis, axis + 1 or None)
    yield from (Factor(key, "value") for key, value in inputs.items() if type(value) is int)


def _measure(factor: Factor) -> Callable[[Probe], int]:
    def measure(probe: Probe) -> int:
        value = inputs_of(probe.arguments).get(factor.argument) if probe.arguments else None
        if not isinstance(value, Tensor):
            return value or 0
        sizes = value.shape[factor.start : factor.stop]
        return span_of(value) if factor.kind == "span" else math.prod(sizes)

    return measure
