"""Tries shapes on a task that is still being written."""

import json
import secrets
import time
from dataclasses import replace
from functools import partial

from flopsmith.worker.errors import UsageError
from flopsmith.worker.formats.checks import CheckFinder
from flopsmith.worker.modules import summary
from flopsmith.worker.patterns import pattern_of
from flopsmith.worker.referee.needs import Needs
from flopsmith.worker.referee.oracle import Expected, expect
from flopsmith.worker.referee.original import OriginalFailed, OriginalRunner
from flopsmith.worker.referee.steadiness import (
    reads_out_of_bounds,
    require_configs_agree,
    require_repeatable,
)
from flopsmith.worker.referee.variants import tensor_names
from flopsmith.worker.refusal import Refused
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.tensors import Arguments, tensors_in

_MOST_ELEMENTS = 2**26
"""A CHECK shape may have 256 MB of inputs."""


class Probe:
    def __init__(
        self, task: Task, device: str, seconds: float, original: OriginalRunner | None = None
    ) -> None:
        """After `seconds`, no further shape is tried."""
        self._original = original
        if original:
            task = replace(task, run_original=partial(original.run, config=0))
        # On a GPU, PyTorch's first index out of range would be this process's last operation.
        self._task, self._device = task, "cpu" if task.reference else device
        self._most_elements = _MOST_ELEMENTS
        self._deadline = time.monotonic() + seconds
        self._elements: dict[str, int | None] = {}
        self._seconds: dict[str, float] = {}
        self._straying: set[str] = set()
        self._runs_on_meta = task.reference is not None
        self.needs_finite = True
        """An original that meets a shape it was not written for reads or leaves poison."""
        self._last_error = "it has no shape that is small enough to check"

    def finder(self, floors: dict[str, int]) -> CheckFinder:
        is_interpreted = self._device == "cpu" and self._task.reference is None
        return CheckFinder(self.elements, self.works, is_interpreted, floors)

    def elements(self, shape: Shape) -> int | None:
        if (key := json.dumps(shape)) not in self._elements:
            self._elements[key] = self._count(shape)
        return self._elements[key]

    def works(self, shape: Shape) -> bool:
        elements = self.elements(shape) or 0
        if elements > self._most_elements or time.monotonic() > self._deadline:
            return False
        began = time.monotonic()
        try:
            arguments = self._task.draw(shape, secrets.randbits(63), self._device)
            expected = expect(self._task, arguments, nudged=False)
            self._seconds[json.dumps(shape)] = time.monotonic() - began
            if self.needs_finite and not expected.finite:
                return False
            self._require_steady(json.dumps(shape), arguments, expected)
        except Exception as error:
            self._last_error = str(error) if isinstance(error, OriginalFailed) else summary(error)
            if isinstance(error.__cause__, Refused) and error.__cause__.kind == "timeout":
                self._most_elements = elements // 2
            return False
        if not expected.standards:
            self._last_error = "its call returns no tensor, and changes none"
        return bool(expected.standards)

    def interpreted_seconds(self, shape: Shape) -> float:
        """Of a shape that `works`."""
        return self._seconds[json.dumps(shape)] if self._device == "cpu" else 0

    def strays(self, shape: Shape) -> bool:
        """Of a shape that `works`: whether the result holds what lies outside the tensors."""
        return json.dumps(shape) in self._straying

    def has_products(self, shape: Shape) -> bool:
        needs = Needs()
        needs.add(self._task, self._task.draw(shape, 0, "cpu"))
        return needs.matrix_flops > 0

    def patterns(self, shape: Shape) -> dict[str, str]:
        """The inputs that the task makes triangular or symmetric."""
        arguments = self._task.draw(shape, 0, "cpu")
        named = zip(tensor_names(self._task, arguments), tensors_in(arguments), strict=True)
        return {name: found for name, tensor in named if (found := pattern_of(tensor))}

    def complaint(self, name: str) -> UsageError:
        return UsageError(f"{name} cannot be judged: {self._last_error[:600].rstrip('.')}.")

    def _require_steady(self, key: str, arguments: Arguments, expected: Expected) -> None:
        if self._original is None:
            return
        if self._task.reference is None:
            require_configs_agree(self._task, self._original, arguments, expected)
            if reads_out_of_bounds(self._original, arguments, expected):
                self._straying.add(key)
        require_repeatable(self._task, arguments, expected)

    def _count(self, shape: Shape) -> int | None:
        try:
            tensors = tensors_in(arguments := self._task.draw(shape, 0, "meta"))
        except Exception as error:
            self._last_error = summary(error)
            return None
        if self._runs_on_meta and self._task.reference:
            try:
                tensors += tensors_in(self._task.reference(*arguments))
            except Exception:
                if self._elements:
                    return None
                self._runs_on_meta = False  # Not even at its own shape, so it needs values.
        return sum(each.numel() for each in tensors)
