"""Finds the shapes at which to check and time code that came with its own."""

import math
import re
import time
from collections.abc import Iterator

from flopsmith.worker.capture.probing import USABLE_MEMORY, Probe
from flopsmith.worker.task import Shape

_SMALL_ELEMENTS = 2**15
_WIDE_ELEMENTS = 2**17
_WORTH_HALVING = 0.6
_SMALLEST_SIZE = 4
_SLOW_SECONDS = 0.3
_WORTH_SHRINKING = 0.7
_MOST_TRIES = 6


class ShapeSearch:
    """Finds CHECK shapes for code that came with large or round ones alone."""

    def __init__(self, probe: Probe, floors: dict[str, int]) -> None:
        """`floors` has the least value of some sizes."""
        if probe.original:  # Or its start would make the first shape seem slow, and shrink it.
            probe.original.start()
        self._probe, self._floors = probe, floors

    def small(self, shape: Shape) -> Shape | None:
        """`shape` itself if it is small enough, or if no smaller one works. None if none does."""
        for frozen in self._frozen_in_turn(shape):
            found, budget, seconds = None, _SMALL_ELEMENTS, math.inf
            while (smaller := self._shrunk(shape, budget, frozen)) != found:
                began = time.monotonic()
                if not self._probe.works(smaller):
                    break
                if (took := time.monotonic() - began) > _WORTH_SHRINKING * seconds:
                    break
                found, seconds = smaller, took
                budget = min(budget, self._probe.elements(smaller) or 0) // 4
                if not self._probe.is_interpreted or seconds < _SLOW_SECONDS:
                    break
            if found is not None:
                return found
        return None

    def fitting(self, shape: Shape, gpu_bytes: int) -> Shape:
        """With sizes halved until it can be timed in that much memory. The batch goes first."""

        def needs(of: Shape) -> int:
            size = self._probe.size(of)
            return size.gpu_bytes if size else 0

        while (now := needs(shape)) > USABLE_MEMORY * gpu_bytes:
            names = sorted(_sizes(shape), key=lambda name: "batch" not in name)
            groups = [[name] for name in names] + _tied(shape)
            halved = list(filter(None, (self._halved(shape, group) for group in groups)))
            best = min(halved, key=lambda h: max(needs(h), _WORTH_HALVING * now), default=shape)
            if needs(best) >= now:
                break
            shape = best
        return shape

    def wide(self, shape: Shape) -> Shape | None:
        """Few rows of the full width, since the width often chooses the code path."""
        narrow = self._shrunk(shape, 0, frozen=set(_sizes(shape)[-1:]))
        fits = 0 < (self._probe.elements(narrow) or 0) <= _WIDE_ELEMENTS
        return narrow if fits and self._probe.works(narrow) else None

    def ragged(self, shape: Shape) -> Shape | None:
        """With as many odd sizes as the code takes, and other floats."""
        odd: dict[str, int] = {}
        for name in _sizes(shape):
            size = self._odd(name, shape[name])
            while size in odd.values():  # Equal sizes would hide an index that is mixed up.
                size += 2
            odd[name] = size
        floats = {key: _other(key, value) for key, value in shape.items() if type(value) is float}
        if self._is_good(whole := shape | odd | floats, shape):
            return whole
        found = shape
        for group in [[name] for name in odd][:_MOST_TRIES] + _tied(shape):
            changed = found | dict.fromkeys(group, odd[group[0]])
            found = changed if self._is_good(changed, found) else found
        if found == shape:
            halved = filter(None, (self._halved(shape, [name]) for name in odd))
            found = next(filter(self._probe.works, halved), shape)
        singly = [{name: value} for name, value in floats.items()][:_MOST_TRIES]
        for others in [floats, *singly] if len(floats) > 1 else singly:
            found = found | others if self._is_good(found | others, found) else found
        return None if found == shape else found

    def _is_good(self, shape: Shape, known: Shape) -> bool:
        """Whether it is new and works, and the original strays no more there than at `known`."""
        probe = self._probe
        if shape == known or probe.elements(shape) is None or not probe.works(shape):
            return False
        return probe.found(known).strays or not probe.found(shape).strays

    def _odd(self, name: str, size: int) -> int:
        smaller = (size - size // 4) | 1
        return smaller if self._floors.get(name, 0) <= smaller < size else (size + 1) | 1

    def _frozen_in_turn(self, shape: Shape) -> Iterator[set[str]]:
        """Sets of sizes to leave alone. The code is likelier to insist on its later ones."""
        sizes, tried = _sizes(shape), list[Shape]()
        singly = [{name} for name in reversed(sizes)]
        tied = [set(group) for group in _tied(shape)]
        together = [set(sizes[at:]) for at in reversed(range(len(sizes)))]
        for frozen in [set[str](), *singly[:_MOST_TRIES], *tied, *together[-3:]]:
            if (plan := self._shrunk(shape, _SMALL_ELEMENTS, frozen)) not in tried:
                tried.append(plan)
                yield frozen

    def _shrunk(self, shape: Shape, budget: int, frozen: set[str]) -> Shape:
        """Halves the largest size again and again. Equal sizes stay equal, if they can."""
        free = [name for name in _sizes(shape) if name not in frozen]
        while free and (self._probe.elements(shape) or 0) > budget:
            name = max(free, key=lambda size: shape[size] * _urgency(size, free))
            equal = [size for size in free if shape[size] == shape[name] and "group" not in name]
            if smaller := self._halved(shape, equal or [name]) or self._halved(shape, [name]):
                shape = smaller
            else:
                free.remove(name)
        return shape

    def _halved(self, shape: Shape, names: list[str]) -> Shape | None:
        half = -(-shape[names[0]] // 2)
        if half < max(_SMALLEST_SIZE, *(self._floors.get(name, 0) for name in names)):
            return None
        smaller = shape | dict.fromkeys(names, half)
        return None if self._probe.elements(smaller) is None else smaller


def _other(name: str, value: float) -> float:
    """Another float. A probability of zero stays, as any other would make the result random."""
    return 0.75 * value if value or re.search("drop|prob|^p$", name) else 0.25


def _urgency(name: str, sizes: list[str]) -> int:
    """A factor on a size, when the largest is chosen to be halved."""
    if "group" in name:  # With as many groups as features, a norm would have nothing to do.
        return 1024
    # The first size counts the programs, as a rule, and each is slow to interpret.
    return 4 if name == sizes[0] else 1


def _sizes(shape: Shape) -> list[str]:
    return [name for name, value in shape.items() if type(value) is int]


def _tied(shape: Shape) -> list[list[str]]:
    """The groups of sizes that are equal."""
    sizes = _sizes(shape)
    groups = {shape[name]: [size for size in sizes if shape[size] == shape[name]] for name in sizes}
    return [group for group in groups.values() if len(group) > 1]
