"""A contender's timed calls, on inputs that change between them and lie where the others' do.

Where a buffer lies moves a kernel's time by a few percent. If each process kept its own places,
that would be a bias which no interval shows. So a process borrows one block from the driver for a
turn and returns it, and the next cuts its buffers at the same offsets from what comes free.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.runner import Transform
from flopsmith.worker.runtime.backward import upstream_places
from flopsmith.worker.tensors import (
    Arguments,
    copy_of,
    flat,
    map_tensors,
    raw_bytes,
    same_bytes,
    sample,
    tensors_in,
)
from flopsmith.worker.timer import Timer
from flopsmith.worker.transforms import transformed

SAMPLED_ELEMENTS = 4096
RESULT_BYTES_A_TURN = 2**30
"""A checked turn keeps the results of all its calls."""

_PAGE_BYTES = 2**21
_MOST_PAGES_A_GAP = 16
_MOST_GAPS = 8
_SMALL_BYTES = 2**20
"""PyTorch's allocator keeps tensors up to this size in blocks of their own."""
_SMALL_TENSORS = 8
_SPARE_BYTES = 8 * 2**30
_MOST_GROWTHS = 2
"""Of the reserved block. Some allocations, such as another stream's, never use it."""


class TimedCalls:
    """The calls of one contender at one workload."""

    def __init__(self, timer: Timer, base: Arguments, mutated: list[int]) -> None:
        """`mutated` counts the input tensors that the task changes, which are results too."""
        self.base, self._timer, self._mutated = base, timer, mutated
        # The watched calls decide whether a backward pass may write to its upstream gradients.
        self._may_change = {*mutated, *upstream_places(base)}
        self._placement = Placement(base)
        self._results: list[list[Tensor]] = []
        self.kept: list[Tensor] = []

    def take_turn(
        self, calls: Iterable[tuple[Callable[..., Any], Transform]], layout: int, checked: bool
    ) -> None:
        """A turn that is `checked` keeps its results and its memory until `inspect`."""
        self._results = []
        arguments = self._placement.take(layout)
        for function, transform in calls:
            self._time(function, arguments, transform, checked)
        del arguments
        torch.cuda.synchronize()
        if not checked:
            self._placement.give_back()

    def inspect(self, seeds: list[int], keep: int | None) -> list[list[Tensor]]:
        """A sample of each call's results, on the CPU, so that reading them needs no GPU."""
        if keep is not None:
            self.kept = [self._placement.lasting_copy(result) for result in self._results[keep]]
        samples = [
            [sample(result, seed, SAMPLED_ELEMENTS).to("cpu", copy=True) for result in results]
            for seed, results in zip(seeds, self._results, strict=True)
        ]
        while self._results:
            _poison(self._results.pop())
        self._placement.give_back()
        return samples

    def host_us(self, function: Callable[..., Any], calls: int) -> float:
        """Times calls in a row, as a model makes them: a lone call finds the host's caches cold."""
        arguments, times = self._placement.take(layout=0), []
        for _ in range(calls):
            # As new values would, or a kernel could recognise the call and skip its work.
            torch.autograd.graph.increment_version(tensors_in(arguments))
            began = time.perf_counter()
            function(*arguments)
            times.append(time.perf_counter() - began)
        del arguments
        torch.cuda.synchronize()
        self._placement.give_back()
        return 1e6 * statistics.median(times)

    def _time(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        transform: Transform,
        checked: bool,
    ) -> None:
        live, given = tensors_in(arguments), tensors_in(transformed(self.base, transform))
        for destination, source in zip(live, given, strict=True):
            flat(destination).copy_(flat(source))
        returned = self._timer.time(partial(function, *arguments))
        results = [*tensors_in(returned), *(live[index] for index in self._mutated)]
        if checked:
            # Copied on the caller's stream, as the caller's next kernel would read them.
            self._results.append([result.clone() for result in results])
            for index, (now, before) in enumerate(zip(live, given, strict=True)):
                if index not in self._may_change and not same_bytes(now, before):
                    raise Refused("changed_input", f"a timed call changed input tensor {index}")
        if not transform:  # The next call has the same answer, and must not find it in its buffers.
            _poison(results)


class Placement:
    """Lends a turn its inputs, with room behind them for whatever its calls allocate."""

    def __init__(self, base: Arguments) -> None:
        self._base = base
        self._gap_count = min(len(tensors_in(base)), _MOST_GAPS)
        self._room = (self._gap_count + 1) * _MOST_PAGES_A_GAP * _PAGE_BYTES
        self._slack, self._without_block, self._growths = self._room, 0, 0
        self._held: list[Tensor] | None = None

    def take(self, layout: int) -> Arguments:
        """Copies of the inputs. The same `layout` gives the same offsets in every process."""
        self.give_back()
        self._held = held = _plug_holes()
        self._without_block = torch.cuda.memory_reserved()
        # Freed at once, these stay with the allocator, so that no call waits for the driver.
        with suppress(torch.OutOfMemoryError):
            _ = [_bytes(size) for size in (self._room, *[_SMALL_BYTES] * _SMALL_TENSORS)]
            del _
        chance, gaps_left = random.Random(layout), iter(range(self._gap_count))

        def leave_a_gap() -> None:
            held.append(_bytes(chance.randint(1, _MOST_PAGES_A_GAP) * _PAGE_BYTES))
            held.append(_bytes(chance.randint(1, _SMALL_BYTES // 4)))

        def after_a_gap(tensor: Tensor) -> Tensor:
            if next(gaps_left, None) is not None:
                leave_a_gap()
            return copy_of(tensor)

        placed: Arguments = map_tensors(after_a_gap, self._base)
        leave_a_gap()
        return placed

    def give_back(self) -> None:
        if self._held is not None:
            taken = torch.cuda.memory_reserved() - self._without_block
            if taken > self._room + self._slack // 2 and self._growths < _MOST_GROWTHS:
                self._room, self._growths = taken + self._slack, self._growths + 1
        self._held = None
        torch.cuda.empty_cache()

    def lasting_copy(self, tensor: Tensor) -> Tensor:
        """A copy outside the block, which could not go back otherwise."""
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(_side_stream()):  # Each stream has its own blocks.
            copy = torch.empty_like(tensor)
        self._without_block += torch.cuda.memory_reserved() - before
        return copy.copy_(tensor)


def free_spare_memory() -> None:
    """Returns what the allocator keeps, if that is much: the judge's other processes need it."""
    cuda = torch.cuda
    if cuda.is_initialized() and cuda.memory_reserved() - cuda.memory_allocated() > _SPARE_BYTES:
        cuda.empty_cache()


def _plug_holes() -> list[Tensor]:
    """Takes the free stretches between older tensors, which differ with a process's history."""
    if torch.cuda.get_allocator_backend() != "native":
        return []
    stream, sizes = torch.cuda.current_stream().cuda_stream, list[int]()
    for segment in torch.cuda.memory_snapshot():
        holes = (block["size"] for block in segment["blocks"] if block["state"] == "inactive")
        for size in holes if segment["stream"] == stream else ():
            piece = _SMALL_BYTES if segment["segment_type"] == "small" else size
            sizes += [min(piece, left) for left in range(size, 0, -piece)]
    return [_bytes(size) for size in sorted(sizes, reverse=True)]


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cuda")


def _poison(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        raw_bytes(tensor).fill_(0xFF)
