"""Tries shapes on a task that is still being written, to find small and odd ones to check."""

import json
import math
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.worker.modules import summary, write_files
from flopsmith.worker.referee import steadiness
from flopsmith.worker.referee.oracle import OriginalFailed, OriginalRunner, expect
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Shape, Task, read_folder
from flopsmith.worker.tensors import Arguments, tensors_in

_SMALL_ELEMENTS = 2**15
_WIDE_ELEMENTS = 2**17
_MOST_ELEMENTS = 2**26
"""A CHECK shape may have 256 MB of inputs."""
_SMALLEST_SIZE = 4
_SLOW_SECONDS = 0.3
_WORTH_SHRINKING = 0.7
_MOST_TRIES = 6
_AFFORDABLE_SECONDS = 1.0
_ELEMENTS_A_SECOND = {"interpreted": 2**17, "reference": 2**21, "gpu": 2**25}
"""Estimates: for a candidate with no GPU, PyTorch on one core, and copies to a runner's GPU."""
_GPU_CHECK_SECONDS = 0.1
"""An estimate, of a share in the compiles and autotuning that new shapes cause."""


@contextmanager
def drafted(files: dict[str, str]) -> Iterator[Task]:
    with scratch_folder(files) as folder:
        yield read_folder(folder)


@contextmanager
def scratch_folder(files: dict[str, str]) -> Iterator[Path]:
    """A folder whose modules are forgotten afterwards, so that the finished task can be opened."""
    paths = list(sys.path)
    with tempfile.TemporaryDirectory(prefix="importing-", dir=Path.cwd()) as name:
        write_files(folder := Path(name).resolve(), files)
        try:
            yield folder
        finally:
            for key, module in list(sys.modules.items()):
                spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
                if spec and str(folder) in f"{spec.origin} {spec.submodule_search_locations}":
                    del sys.modules[key]
            sys.path[:] = paths


@dataclass
class ProbeResult:
    """What the original did at one shape. All is empty for a shape that was not tried."""

    seconds: float = 0.0
    changed: set[int] = field(default_factory=set)
    """The inputs that it changed, in the order of `tensors_in`."""
    strays: bool = False
    """Whether its result holds what lies outside the tensors."""


class Probe:
    """Calls the original, to see which shapes it takes and what they cost."""

    def __init__(
        self, task: Task, device: str, seconds: float, original: OriginalRunner | None = None
    ) -> None:
        """After `seconds`, no further shape is tried."""
        self.original = original
        if original:
            task = replace(task, run_original=partial(original.run, config=0))
        # On a GPU, PyTorch's first index out of range would be this process's last operation.
        self._task, self._device = task, "cpu" if task.reference else device
        self._has_gpu = device == "cuda"
        self.is_interpreted = not (self._has_gpu or task.reference)
        self._most_elements = _MOST_ELEMENTS
        self._deadline = time.monotonic() + seconds
        self._halfway = self._deadline - seconds / 2
        self._elements: dict[str, int | None] = {}
        self._results: dict[str, ProbeResult] = {}
        self._repeated: set[object] = set()
        self._runs_on_meta = task.reference is not None
        self.needs_finite = True
        """An original that meets a shape it was not written for reads or leaves poison."""
        self.last_error = "it has no shape that is small enough to check"

    def found(self, shape: Shape) -> ProbeResult:
        return self._results.setdefault(json.dumps(shape), ProbeResult())

    def elements(self, shape: Shape) -> int | None:
        """In the call's tensors, found without values. None for a shape that is plainly no use."""
        if (key := json.dumps(shape)) not in self._elements:
            self._elements[key] = self._count(shape)
        return self._elements[key]

    def works(self, shape: Shape) -> bool:
        """Whether the original has one answer there. If not, `last_error` says why."""
        elements, found = self.elements(shape) or 0, self.found(shape)
        if (began := time.monotonic()) > self._deadline:
            return self._fails("no time was left to try it; raise --timeout")
        if elements > self._most_elements:
            return self._fails(f"it has over {self._most_elements} elements")
        try:
            arguments = self._task.draw(shape, secrets.randbits(63), self._device)
            expected = expect(self._task, arguments, nudged=False)
            found.seconds, found.changed = time.monotonic() - began, set(expected.mutated)
            if self.needs_finite and not expected.finite:
                return False
            self._require_steady(shape, arguments, expected)
        except Exception as error:
            if isinstance(error.__cause__, Refused) and error.__cause__.kind == "timeout":
                self._most_elements = elements // 2
            return self._fails(str(error) if isinstance(error, OriginalFailed) else summary(error))
        # That an example's call changes nothing is a result too, as for padding.
        return bool(expected.standards or "example_call" in shape) or self._fails(
            "its call returns no tensor, and changes none that holds random data. If it "
            "changes only rare values, name a function that also returns that tensor"
        )

    def agree(self, shape: Shape, other: Shape) -> bool:
        """Whether two ways to make one call give the same results. `shape` is one that `works`."""
        seed = secrets.randbits(63)
        try:
            draws = (self._task.draw(way, seed, self._device) for way in (shape, other))
            one, two = (expect(self._task, arguments, nudged=False) for arguments in draws)
        except Exception:
            return False
        self.found(other).seconds = self.found(shape).seconds
        return steadiness.are_alike(one, two)

    def interpreted_seconds(self, shape: Shape) -> float:
        return self.found(shape).seconds if self._device == "cpu" else 0

    def check_seconds(self, shape: Shape, recorded: float = 0.0) -> float:
        """About how long a check takes. `recorded` stands in for a shape that was not tried."""
        if self.is_interpreted:
            return self.found(shape).seconds or recorded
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

    def complaint(self, name: str) -> UsageError:
        return UsageError(f"{name} cannot be judged: {self.last_error}.")

    def _fails(self, reason: str) -> bool:
        self.last_error = reason[:600].rstrip(".")
        return False

    def _require_steady(self, shape: Shape, arguments: Arguments, expected: Expected) -> None:
        if (original := self.original) is None:
            return
        # The interpreter has no races, so there a kind of call is random at all shapes or at none.
        kind = shape.get("call"), shape.get("gradients")
        if self._has_gpu or kind not in self._repeated or steadiness.may_hide_strays(expected):
            steadiness.require_repeatable(self._task, arguments, expected)
            self._repeated.add(kind)
        if self._task.reference is None:
            until = self._halfway if self._has_gpu else 0
            steadiness.require_configs_agree(self._task, original, arguments, expected, until)
            if steadiness.reads_out_of_bounds(original, arguments, expected):
                self.found(shape).strays = True

    def _count(self, shape: Shape) -> int | None:
        try:
            tensors = tensors_in(arguments := self._task.draw(shape, 0, "meta"))
        except Exception as error:
            self._fails(summary(error))
            return None
        if self._runs_on_meta and self._task.reference:
            try:
                tensors += tensors_in(self._task.reference(*arguments))
            except Exception:
                if self._elements:
                    return None
                self._runs_on_meta = False  # Not even at its own shape, so it needs values.
        return sum(tensor.numel() for tensor in tensors)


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
        is_new = shape != known and self._probe.elements(shape) is not None
        return is_new and self._probe.works(shape)

    def _odd(self, name: str, size: int) -> int:
        smaller = (size - size // 4) | 1
        return smaller if self._floors.get(name, 0) <= smaller < size else (size + 1) | 1

    def _frozen_in_turn(self, shape: Shape) -> Iterator[set[str]]:
        """Sets of sizes to leave alone. The code is likelier to insist on its later ones."""
        sizes, tried = _sizes(shape), list[Shape]()
        singly = [{name} for name in reversed(sizes)]
        together = [set(sizes[at:]) for at in reversed(range(len(sizes)))]
        for frozen in [set[str](), *singly[:_MOST_TRIES], *together[-3:]]:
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
