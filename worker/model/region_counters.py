"""Python integers that a call reads and raises, as a cache may count its tokens."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from flopsmith.worker.model.region_call import RegionCall, Unfit
from flopsmith.worker.model.region_interface import Item, Place, interface_of, text_of
from flopsmith.worker.model.region_probe import Probe, probe

_LARGEST = 2**62
_OTHER_USES = (
    "mul rmul truediv rtruediv floordiv rfloordiv mod rmod divmod rdivmod pow rpow rsub neg abs "
    "and rand or ror xor rxor lshift rlshift rshift rrshift invert float int index hash format"
)


@dataclass
class _Bounds:
    """The values at which each comparison so far would have had the same answer."""

    real: int
    low: int = 0
    high: int = _LARGEST

    def part_below(self, first: int) -> None:
        if first > self.real:
            self.high = min(self.high, first - 1)
        else:
            self.low = max(self.low, first)

    def pin(self) -> None:
        self.low = self.high = self.real


class _Count(int):
    """A counter plus a constant. Any use but a sum or a comparison pins it to its value."""

    bounds: _Bounds

    @classmethod
    def of(cls, value: int, bounds: _Bounds) -> Self:
        count = cls(value)
        count.bounds = bounds
        return count

    def __add__(self, other: Any) -> Any:
        if type(other) is not int:
            self.bounds.pin()
            return self.real + other
        return self.of(self.real + other, self.bounds)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __bool__(self) -> bool:
        return self != 0


def _comparing(name: str, edges: tuple[int, ...]) -> Callable[..., Any]:
    def compare(self: _Count, other: Any) -> Any:
        if type(other) is not int:
            self.bounds.pin()
        for edge in edges if type(other) is int else ():
            self.bounds.part_below(other + edge - self.real + self.bounds.real)
        return getattr(operator, name)(self.real, other)

    return compare


def _pinning(name: str) -> Callable[..., Any]:
    def use(self: _Count, *others: Any) -> Any:
        self.bounds.pin()
        return getattr(int, name)(self, *others)

    return use


_EDGES = {"lt": (0,), "ge": (0,), "le": (1,), "gt": (1,), "eq": (0, 1), "ne": (0, 1)}
"""Where the answer of each comparison changes, from its other operand on."""
for _name, _edges in _EDGES.items():
    setattr(_Count, f"__{_name}__", _comparing(_name, _edges))
for _name in _OTHER_USES.split():
    setattr(_Count, f"__{_name}__", _pinning(f"__{_name}__"))


def counter_ranges(
    call: RegionCall, tensors: Mapping[str, Tensor], counters: Mapping[Place, int]
) -> dict[Place, tuple[int, int]]:
    """Where each may lie without changing what the call computes. Raises `Unfit`."""
    if not counters:
        return {}

    def at(values: Mapping[Place, int]) -> Probe:
        def change(named: dict[str, Any]) -> None:
            for (name, *steps, last), value in values.items():
                owner = named[name]
                for step in steps:
                    owner = owner[step.key] if isinstance(step, Item) else getattr(owner, step)
                if isinstance(last, Item):
                    owner[last.key] = value
                else:
                    setattr(owner, last, value)

        return probe(call, tensors, change=change)

    def outcome(found: Probe) -> object:
        interface = interface_of(call, found)
        return found.computation, interface.facts, interface.result, interface.writes

    bounds = {place: _Bounds(real) for place, real in counters.items()}
    at({place: _Count.of(one.real, one) for place, one in bounds.items()})
    usual = outcome(at(counters))
    for place, one in bounds.items():
        # As a size, an index or an operator's argument, it is used with no call of a method.
        others = {one.low, min(one.real + 1, one.high), min(one.high, 2 * one.real + 1000)}
        if one.low >= one.high or any(outcome(at({place: n})) != usual for n in others):
            raise Unfit(f"it counts in Python, in `{text_of(place)}`, so no two calls are alike")
    return {place: (one.low, one.high) for place, one in bounds.items()}
