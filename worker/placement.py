"""Gives every kernel in a race the same places in the card's memory.

Which physical pages hold a buffer moves a kernel's time by a few percent. If each process kept its
own, that would be a bias which no interval shows. So a process borrows one block from the driver
for a turn and returns it, and the next cuts its buffers at the same offsets from what comes free.
"""

import random
from contextlib import suppress

import torch
from torch import Tensor

from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, tensors_in

_PAGE_BYTES = 2**21
_MOST_PAGES_A_GAP = 16
_MOST_GAPS = 8
_SMALL_BYTES = 2**20
"""PyTorch's allocator keeps tensors up to this size in blocks of their own."""
_SMALL_TENSORS = 4
_MOST_GROWTHS = 2
"""Of the reserved block. Some allocations, such as another stream's, never use it."""


class Placement:
    def __init__(self, base: Arguments) -> None:
        self._base = base
        self._gap_count = min(len(tensors_in(base)), _MOST_GAPS)
        self._room = (self._gap_count + 1) * _MOST_PAGES_A_GAP * _PAGE_BYTES
        self._slack, self._without_block, self._growths = self._room, 0, 0
        self._gaps: list[Tensor] = []
        self._layout: int | None = None
        self._live: Arguments = ()
        self._aside = torch.cuda.Stream()

    def inputs(self, layout: int) -> Arguments:
        """Copies of the inputs, with room behind them. The same `layout` gives the same offsets."""
        if layout != self._layout:
            self.give_back()
            self._without_block, self._layout = torch.cuda.memory_reserved(), layout
            # Freed at once, these stay with the allocator, so that no call waits for the driver.
            with suppress(torch.OutOfMemoryError):
                _ = [_bytes(size) for size in (self._room, *[_SMALL_BYTES] * _SMALL_TENSORS)]
                del _
            self._live = self._spread(random.Random(layout))
        return self._live

    def give_back(self) -> None:
        if self._layout is not None:
            taken = torch.cuda.memory_reserved() - self._without_block
            if taken > self._room + self._slack // 2 and self._growths < _MOST_GROWTHS:
                self._room, self._growths = taken + self._slack, self._growths + 1
        self._live, self._gaps, self._layout = (), [], None
        torch.cuda.empty_cache()

    def lasting_copy(self, tensor: Tensor) -> Tensor:
        """Outside the block, which could not go back otherwise. Each stream has its own blocks."""
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(self._aside):
            copy = torch.empty_like(tensor)
        self._without_block += torch.cuda.memory_reserved() - before
        return copy.copy_(tensor)

    def _spread(self, chance: random.Random) -> Arguments:
        def after_a_gap(tensor: Tensor) -> Tensor:
            if len(self._gaps) < self._gap_count:
                self._gaps.append(_bytes(chance.randint(1, _MOST_PAGES_A_GAP) * _PAGE_BYTES))
            return copy_of(tensor)

        placed: Arguments = map_tensors(after_a_gap, self._base)
        self._gaps.append(_bytes(chance.randint(1, _MOST_PAGES_A_GAP) * _PAGE_BYTES))
        return placed


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cuda")
