"""Repeated calls of one function, on inputs that change between them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.placement import Placement
from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.refusal import Refused
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.tensors import Arguments, flat, raw_bytes, same_bytes, sample, tensors_in

SAMPLES_A_LAP = 4096


class TimedCalls:
    """`mutated` counts the input tensors that the task changes, which are results too."""

    def __init__(self, stopwatch: Stopwatch, base: Arguments, mutated: list[int]) -> None:
        self._stopwatch, self._base, self._mutated = stopwatch, base, mutated
        self._placement = Placement(base)
        self._latest: list[Tensor] = []
        self.kept: list[Tensor] = []

    def lap(self, function: Callable[..., Any], recipe: Recipe, layout: int) -> None:
        """With an empty `recipe` the answer stays the same, so no buffer is freed that holds it."""
        if not recipe:
            _poison(self._latest)
        self._latest = []
        arguments = self._placement.inputs(layout)
        live, given = tensors_in(arguments), tensors_in(derive(self._base, recipe))
        for destination, source in zip(live, given, strict=True):
            flat(destination).copy_(flat(source))
        result = self._stopwatch.lap(lambda: function(*arguments))
        # Copied on the caller's stream, as the caller's next kernel would read them.
        results = [*tensors_in(result), *(live[index] for index in self._mutated)]
        self._latest = [each.clone() for each in results]
        for index, (now, before) in enumerate(zip(live, given, strict=True)):
            if index not in self._mutated and not same_bytes(now, before):
                raise Refused("rule", f"a timed call changed input tensor {index}")
        if not recipe:
            _poison(results)

    def inspect(self, seed: int, keep: bool) -> list[Tensor]:
        """A sample of the last lap's results, asked for only once that lap is over."""
        if keep:
            self.kept = [self._placement.lasting_copy(each) for each in self._latest]
        # On the CPU, so that reading them leaves the GPU to the next lane.
        return [sample(each, seed, SAMPLES_A_LAP).to("cpu", copy=True) for each in self._latest]

    def give_back(self) -> None:
        _poison(self._latest)
        self._latest = []
        self._placement.give_back()

    def host_us(self, function: Callable[..., Any], calls: int) -> float:
        """Of calls in a row, as a model makes them. A lone call finds the host's caches cold."""
        arguments, times = self._placement.inputs(layout=0), []
        for _ in range(calls):
            began = time.perf_counter()
            function(*arguments)
            times.append(time.perf_counter() - began)
        del arguments
        torch.cuda.synchronize()
        self.give_back()
        return 1e6 * statistics.median(times)


def _poison(tensors: list[Tensor]) -> None:
    for each in tensors:
        raw_bytes(each).fill_(0xFF)
