"""Repeated calls of one function, on inputs that change in place between them."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.refusal import Refused
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.tensors import (
    Arguments,
    copy_of,
    flat,
    map_tensors,
    same_bytes,
    sample,
    tensors_in,
)

SAMPLES_A_LAP = 4096

_LAPS_AT_ONE_ADDRESS = 2
_PAGE_BYTES = 2**21
_MOST_PAGES_A_GAP = 96
_random = random.SystemRandom()


class TimedCalls:
    """`mutated` counts the input tensors that the task changes, which are results too.

    Where buffers lie in memory moves a kernel's time by a few percent. That is a bias which no
    interval shows, so the buffers move between laps, to turn some of it into noise.
    """

    def __init__(self, stopwatch: Stopwatch, base: Arguments, mutated: list[int]) -> None:
        self._stopwatch, self._base, self._mutated = stopwatch, base, mutated
        self._live: Arguments = ()
        self._gaps: list[Tensor] = []
        self._latest: list[Tensor] = []
        self._laps = 0
        self.kept: list[Tensor] = []
        _reserve_room(tensors_in(base))

    def lap(self, function: Callable[..., Any], recipe: Recipe) -> None:
        self._latest = []
        if self._laps % _LAPS_AT_ONE_ADDRESS == 0:
            self._live, self._gaps = (), []
            self._live = map_tensors(self._placed_anew, self._base)
        self._laps += 1
        live, given = tensors_in(self._live), tensors_in(derive(self._base, recipe))
        for destination, source in zip(live, given, strict=True):
            flat(destination).copy_(flat(source))
        before_outputs = _gap()
        result = self._stopwatch.lap(lambda: function(*self._live))
        del before_outputs
        # Copied on the caller's stream, as the caller's next kernel would read them.
        results = [*tensors_in(result), *(live[index] for index in self._mutated)]
        self._latest = [each.clone() for each in results]
        for index, (now, before) in enumerate(zip(live, given, strict=True)):
            if index not in self._mutated and not same_bytes(now, before):
                raise Refused("rule", f"a timed call changed input tensor {index}")

    def inspect(self, seed: int, keep: bool) -> list[Tensor]:
        """A sample of the last lap's results, asked for only once that lap is over."""
        if keep:
            self.kept = self._latest
        return [sample(each, seed, SAMPLES_A_LAP) for each in self._latest]

    def host_us(self, function: Callable[..., Any], calls: int) -> float:
        """Of calls in a row, as a model makes them. A lone call finds the host's caches cold."""
        times = []
        for _ in range(calls):
            began = time.perf_counter()
            function(*self._live)
            times.append(time.perf_counter() - began)
        torch.cuda.synchronize()
        return 1e6 * statistics.median(times)

    def _placed_anew(self, tensor: Tensor) -> Tensor:
        self._gaps.append(_gap())
        return copy_of(tensor)


def _gap() -> Tensor:
    size = _random.randint(1, _MOST_PAGES_A_GAP) * _PAGE_BYTES
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _reserve_room(inputs: list[Tensor]) -> None:
    """Leaves PyTorch's allocator one large free block, from which gaps and buffers are cut."""
    torch.cuda.empty_cache()
    gaps = (len(inputs) + 1) * _MOST_PAGES_A_GAP * _PAGE_BYTES
    wanted = gaps + 5 * sum(each.nbytes for each in inputs)
    torch.empty(min(wanted, torch.cuda.mem_get_info()[0] // 8), dtype=torch.uint8, device="cuda")
