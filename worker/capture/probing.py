"""Tries shapes on a task that is still being written."""

import json
import secrets
import time
from dataclasses import replace
from functools import partial

import torch

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.worker.capture.checks import CheckFinder
from flopsmith.worker.modules import summary
from flopsmith.worker.referee.inputs import tensor_names
from flopsmith.worker.referee.oracle import OriginalFailed, OriginalRunner, expect
from flopsmith.worker.referee.steadiness import (
    are_alike,
    may_hide_stray_memory,
    reads_out_of_bounds,
    require_configs_agree,
    require_repeatable,
)
from flopsmith.worker.referee.work import WorkCounter
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.transforms import pattern_of

_MOST_ELEMENTS = 2**26
"""A CHECK shape may have 256 MB of inputs."""
_AFFORDABLE_SECONDS = 1.0
_ELEMENTS_A_SECOND = {"interpreted": 2**17, "reference": 2**21, "gpu": 2**25}
"""Estimates: for a candidate with no GPU, PyTorch on one core, and copies to a runner's GPU."""
_GPU_CHECK_SECONDS = 0.1
"""An estimate, of a share in the compiles and autotuning that new shapes cause."""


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
        self._has_gpu = device == "cuda"
        self._most_elements = _MOST_ELEMENTS
        self._deadline = time.monotonic() + seconds
        self._halfway = self._deadline - seconds / 2
        self._elements: dict[str, int | None] = {}
        self._seconds: dict[str, float] = {}
        self._straying: set[str] = set()
        self._changed: dict[str, list[int]] = {}
        self._repeated: set[object] = set()
        self._runs_on_meta = task.reference is not None
        self.needs_finite = True
        """An original that meets a shape it was not written for reads or leaves poison."""
        self._last_error = "it has no shape that is small enough to check"

    def finder(self, floors: dict[str, int]) -> CheckFinder:
        if self._original:  # Or its start would make the first shape seem slow, and shrink it.
            self._original.start()
        is_interpreted = self._device == "cpu" and self._task.reference is None
        return CheckFinder(self.elements, self.works, is_interpreted, floors)

    def elements(self, shape: Shape) -> int | None:
        if (key := json.dumps(shape)) not in self._elements:
            self._elements[key] = self._count(shape)
        return self._elements[key]

    def works(self, shape: Shape) -> bool:
        elements = self.elements(shape) or 0
        if time.monotonic() > self._deadline:
            self._last_error = "no time was left to try it; raise --timeout"
            return False
        if elements > self._most_elements:
            self._last_error = f"it has over {self._most_elements} elements"
            return False
        began = time.monotonic()
        try:
            arguments = self._task.draw(shape, secrets.randbits(63), self._device)
            expected = expect(self._task, arguments, nudged=False)
            self._seconds[json.dumps(shape)] = time.monotonic() - began
            self._changed[json.dumps(shape)] = expected.mutated
            if self.needs_finite and not expected.finite:
                return False
            self._require_steady(shape, arguments, expected)
        except Exception as error:
            self._last_error = str(error) if isinstance(error, OriginalFailed) else summary(error)
            if isinstance(error.__cause__, Refused) and error.__cause__.kind == "timeout":
                self._most_elements = elements // 2
            return False
        if "example_call" in shape:  # That it changes nothing is a result too, as for padding.
            return True
        if not expected.standards:
            self._last_error = (
                "its call returns no tensor, and changes none that holds random data. If it "
                "changes only rare values, name a function that also returns that tensor"
            )
        return bool(expected.standards)

    def agree(self, shape: Shape, other: Shape) -> bool:
        """Whether two ways to make one call give the same results. `shape` is one that `works`."""
        seed = secrets.randbits(63)
        try:
            draws = (self._task.draw(each, seed, self._device) for each in (shape, other))
            one, two = (expect(self._task, each, nudged=False) for each in draws)
        except Exception:
            return False
        self._seconds[json.dumps(other)] = self._seconds[json.dumps(shape)]
        return are_alike(one, two)

    def interpreted_seconds(self, shape: Shape) -> float:
        """Of a shape that `works`."""
        return self._seconds[json.dumps(shape)] if self._device == "cpu" else 0

    def check_seconds(self, shape: Shape, recorded: float = 0.0) -> float:
        """About how long a check takes. `recorded` stands in for a shape that was not tried."""
        if not (self._has_gpu or self._task.reference):
            return self._seconds.get(json.dumps(shape), recorded)
        limit = (
            "interpreted" if not self._has_gpu else "reference" if self._task.reference else "gpu"
        )
        seconds = (self.elements(shape) or 0) / _ELEMENTS_A_SECOND[limit]
        return seconds + _GPU_CHECK_SECONDS * self._has_gpu

    def can_afford(self, shape: Shape, smaller: Shape, recorded: float) -> bool:
        """`smaller` is one that `works`. `recorded` is what the example's call at `shape` took."""
        if not self._has_gpu and recorded > 2 * _AFFORDABLE_SECONDS:  # Its launch was cut short.
            return False
        elements = self.elements(shape) or 0
        seconds = self.interpreted_seconds(smaller) * elements / (self.elements(smaller) or 1)
        has_time = seconds < _AFFORDABLE_SECONDS and time.monotonic() < self._halfway
        return has_time and elements <= self._most_elements

    def changed_inputs(self, shape: Shape) -> set[int]:
        """Of a shape that has been tried: places in the order of `tensors_in`."""
        return set(self._changed.get(json.dumps(shape), []))

    def strays(self, shape: Shape) -> bool:
        """Of a shape that `works`: whether the result holds what lies outside the tensors."""
        return json.dumps(shape) in self._straying

    def has_products(self, shape: Shape) -> bool:
        needs = WorkCounter()
        needs.add(self._task, self._task.draw(shape, 0, "cpu"))
        return needs.matrix_flops > 0

    def patterns(self, shape: Shape) -> dict[str, str]:
        """The random inputs that are triangular or symmetric. A constant one is so by chance."""
        one, other = (self._task.draw(shape, seed, "cpu") for seed in (0, 1))
        drawn = zip(tensor_names(self._task, one), tensors_in(one), tensors_in(other), strict=True)
        random = ((name, first) for name, first, second in drawn if not torch.equal(first, second))
        return {name: found for name, tensor in random if (found := pattern_of(tensor))}

    @property
    def last_error(self) -> str:
        return self._last_error[:600].rstrip(".")

    def complaint(self, name: str) -> UsageError:
        return UsageError(f"{name} cannot be judged: {self.last_error}.")

    def _require_steady(self, shape: Shape, arguments: Arguments, expected: Expected) -> None:
        if (original := self._original) is None:
            return
        # The interpreter has no races, so there a kind of call is random at all shapes or at none.
        kind = shape.get("call"), shape.get("gradients")
        if original.on_gpu or kind not in self._repeated or may_hide_stray_memory(expected):
            require_repeatable(self._task, arguments, expected)
            self._repeated.add(kind)
        if self._task.reference is None:
            until = self._halfway if original.on_gpu else 0
            require_configs_agree(self._task, original, arguments, expected, until)
            if reads_out_of_bounds(original, arguments, expected):
                self._straying.add(json.dumps(shape))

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
