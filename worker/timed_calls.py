"""Repeated calls of one function on inputs that change in place between them."""

from collections.abc import Callable
from typing import Any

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


class TimedCalls:
    """`mutated` counts the input tensors that the task changes, which are results too."""

    def __init__(self, stopwatch: Stopwatch, base: Arguments, mutated: list[int]) -> None:
        self._stopwatch = stopwatch
        self._base = base
        self._mutated = mutated
        self._live: Arguments = map_tensors(copy_of, base)
        self._latest: list[Tensor] = []
        self.kept: list[Tensor] = []

    def lap(self, function: Callable[..., Any], recipe: Recipe) -> None:
        live, given = tensors_in(self._live), tensors_in(derive(self._base, recipe))
        for destination, source in zip(live, given, strict=True):
            flat(destination).copy_(flat(source))
        result = self._stopwatch.lap(lambda: function(*self._live))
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
