"""Finds CHECK shapes for code that came with large or round ones alone."""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from flopsmith.worker.task import Shape

_ELEMENTS = 2**15
_WIDE_ELEMENTS = 2**17
_SMALLEST = 4
_SLOW_SECONDS = 0.3
_WORTH_SHRINKING = 0.7
_MOST_TRIES = 6


@dataclass(frozen=True)
class CheckFinder:
    elements: Callable[[Shape], int | None]
    """Cheap to ask. None for a shape that is plainly no use."""
    works: Callable[[Shape], bool]
    """Makes a real call."""
    interpreted: bool
    floors: dict[str, int] = field(default_factory=dict)

    def small(self, shape: Shape) -> Shape | None:
        """`shape` itself if it is small enough, or if no smaller one works."""
        for frozen in self._frozen_in_turn(shape):
            found, budget, seconds = None, _ELEMENTS, math.inf
            while (smaller := self._shrunk(shape, budget, frozen)) != found:
                began = time.monotonic()
                if not self.works(smaller):
                    break
                if (took := time.monotonic() - began) > _WORTH_SHRINKING * seconds:
                    break
                found, seconds = smaller, took
                budget = min(budget, self.elements(smaller) or 0) // 4
                if not self.interpreted or seconds < _SLOW_SECONDS:
                    break
            if found is not None:
                return found
        return None

    def wide(self, shape: Shape) -> Shape | None:
        """Few rows of the full width, since the width often chooses the code path."""
        sizes = _sizes(shape)
        narrow = self._shrunk(shape, 0, frozen=set(sizes[-1:]))
        fits = 0 < (self.elements(narrow) or 0) <= _WIDE_ELEMENTS
        return narrow if fits and self.works(narrow) else None

    def ragged(self, shape: Shape) -> Shape | None:
        """With as many odd sizes as the code takes, and other floats."""
        odd: dict[str, int] = {}
        for name in _sizes(shape):
            size = self._odd(name, shape[name])
            while size in odd.values():  # Equal sizes would hide an index that is mixed up.
                size += 2
            odd[name] = size
        floats = {name: _other(name, each) for name, each in shape.items() if type(each) is float}
        if self._is_good(whole := shape | odd | floats, shape):
            return whole
        found = shape
        for group in [[name] for name in odd][:_MOST_TRIES] + _tied(shape):
            changed = found | dict.fromkeys(group, odd[group[0]])
            found = changed if self._is_good(changed, found) else found
        if found == shape:
            halved = (self._halved(shape, [name]) for name in odd)
            found = next((each for each in halved if each and self.works(each)), shape)
        singly = [{name: each} for name, each in floats.items()][:_MOST_TRIES]
        for others in [floats, *singly] if len(floats) > 1 else singly:
            found = found | others if self._is_good(found | others, found) else found
        return None if found == shape else found

    def _is_good(self, shape: Shape, known: Shape) -> bool:
        return shape != known and self.elements(shape) is not None and self.works(shape)

    def _odd(self, name: str, size: int) -> int:
        smaller = (size - size // 4) | 1
        return smaller if self.floors.get(name, 0) <= smaller < size else (size + 1) | 1

    def _frozen_in_turn(self, shape: Shape) -> Iterator[set[str]]:
        """Later sizes are likelier to be ones that the code insists on."""
        sizes, tried = _sizes(shape), list[Shape]()
        singly = [{name} for name in reversed(sizes)]
        together = [set(sizes[at:]) for at in reversed(range(len(sizes)))]
        for frozen in [set[str](), *singly[:_MOST_TRIES], *together[-3:]]:
            if (plan := self._shrunk(shape, _ELEMENTS, frozen)) not in tried:
                tried.append(plan)
                yield frozen

    def _shrunk(self, shape: Shape, budget: int, frozen: set[str]) -> Shape:
        """Halves the largest size again and again. Equal sizes stay equal, if they can."""
        free = [name for name in _sizes(shape) if name not in frozen]
        while free and (self.elements(shape) or 0) > budget:
            name = max(free, key=lambda each: shape[each] * _urgency(each, free))
            equal = [each for each in free if shape[each] == shape[name] and "group" not in name]
            if smaller := self._halved(shape, equal or [name]) or self._halved(shape, [name]):
                shape = smaller
            else:
                free.remove(name)
        return shape

    def _halved(self, shape: Shape, names: list[str]) -> Shape | None:
        half = -(-shape[names[0]] // 2)
        if half < max(_SMALLEST, *(self.floors.get(name, 0) for name in names)):
            return None
        smaller = shape | dict.fromkeys(names, half)
        return None if self.elements(smaller) is None else smaller


def _other(name: str, value: float) -> float:
    """A probability of zero stays, as any other would make the result random."""
    return 0.75 * value if value or re.search("drop|prob|^p$", name) else 0.25


def _urgency(name: str, sizes: list[str]) -> int:
    if "group" in name:  # With as many groups as features, a norm would have nothing to do.
        return 1024
    # The first size counts the programs, as a rule, and each is slow to interpret.
    return 4 if name == sizes[0] else 1


def _sizes(shape: Shape) -> list[str]:
    return [name for name, value in shape.items() if type(value) is int]


def _tied(shape: Shape) -> list[list[str]]:
    sizes = _sizes(shape)
    groups = {shape[name]: [each for each in sizes if shape[each] == shape[name]] for name in sizes}
    return [group for group in groups.values() if len(group) > 1]
