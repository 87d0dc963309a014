"""Chooses BENCH and CHECK from the workloads that a problem lists."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import Problem
from flopsmith.protocol.referee import shape_text
from flopsmith.worker.capture.probing import USABLE_MEMORY, Probe
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.no_gpu import Redirect
from flopsmith.worker.task import MAX_SHAPES, Shape, Task
from flopsmith.worker.tensors import tensors_in

# In elements of the inputs and outputs together, by device.
_SMALL = {"cpu": 2**17, "cuda": 2**24}
_TOO_LARGE = {"cpu": 2**20, "cuda": 2**26}
_MOST_CHECKS = {"cpu": 6, "cuda": 16}
_FEWEST_CHECKS = 3
_MOST_WITH_VALUES = 2**25
"""With no GPU, the elements of a timed call that the CPU has to make, since it needs values."""
_ALIGNMENTS = (128, 16)
_WORTH_HALVING = 0.9
"""Beside large weights, fewer rows save nothing and would only check less."""


class ProblemShapes:
    """A kernel may rely on what all the workloads share, so smaller shapes try to keep that."""

    def __init__(self, problem: Problem, task: Task, probe: Probe, device: str) -> None:
        self._problem, self._task, self._probe, self._device = problem, task, probe, device
        self._all = _distinct([*problem.tests, *problem.benchmarks])
        self.notes: list[Note] = []

    def checks(self) -> list[Shape]:
        """The smallest of each kind of test, then more of the small ones. Empty if none works."""
        tests = sorted(_distinct(self._problem.tests or self._all), key=_volume)
        firsts = {_kind(test): test for test in reversed(tests)}
        leading = sorted(firsts.values(), key=_volume)
        found: list[Shape] = []
        most = _MOST_CHECKS[self._device]
        for test in [*leading, *(test for test in tests if test not in leading)]:
            is_needed = test in leading or len(found) < _FEWEST_CHECKS
            if len(found) == most or not (is_needed or self._is_small(test)):
                continue
            if (shape := self._checkable(test, found)) and shape not in found:
                found.append(shape)
        found += filter(None, [self._ragged(found)])
        self._note_gaps(found, len(firsts))
        return found

    def benchmarks(self) -> list[Shape]:
        """All that this machine can time, or else a smaller one."""
        own = _distinct(self._problem.benchmarks)
        by_size = sorted(own, key=_volume)
        count = min(len(own), MAX_SHAPES)
        spread = [by_size[at * (len(own) - 1) // max(count - 1, 1)] for at in range(count)]
        if self._device == "cuda":
            kept, why = self._fitting_the_gpu(spread), "the judge's copies would not fit this GPU"
        else:
            kept = list(filter(self._can_be_counted, spread))
            kept = kept or [self._shrunk(spread[0], _TOO_LARGE["cpu"], _ALIGNMENTS[0])]
            why = "with no GPU, the CPU would have to compute their values"
        if len(kept) == count < len(own):
            why = f"a task has at most {MAX_SHAPES}"
        if left_out := [shape for shape in own if shape not in kept]:
            text = (
                f"{len(left_out)} of the problem's {len(own)} benchmarks, such as "
                f"{shape_text(left_out[-1])}, are not timed, because {why}. --shape chooses others."
            )
            instead = f" It is timed at {shape_text(kept[0])}." * (kept[0] not in own)
            self.notes.append(Note("smaller_bench", text + instead))
        return [shape for shape in own if shape in kept] or kept

    def _is_small(self, shape: Shape) -> bool:
        return self._elements(shape) <= _SMALL[self._device]

    def _elements(self, shape: Shape) -> float:
        """Infinite for a shape that is no use, or that would take long to measure."""
        if (needed := self._elements_with_values(shape)) and needed > _MOST_WITH_VALUES:
            return needed
        return self._probe.elements(shape) or math.inf

    def _checkable(self, test: Shape, found: list[Shape]) -> Shape | None:
        """The test, or the first smaller version of it that the original takes."""
        small, too_large = _SMALL[self._device], _TOO_LARGE[self._device]
        shapes = _distinct([test, self._shrunk(test, small)])
        for alignment in _ALIGNMENTS:
            if self._elements(shapes[-1]) > too_large:
                shapes.append(self._shrunk(shapes[-1], too_large // 4, alignment))
        if shapes[-1] in found:  # A larger one has more tiles, and so something new to show.
            shapes = [self._shrunk(test, too_large // 2)]
            shapes *= shapes[0] not in found and self._elements(shapes[0]) <= too_large
        return next(filter(self._works, reversed(shapes)), None)

    def _ragged(self, found: list[Shape]) -> Shape | None:
        """With odd values for the sizes that are free, if every check so far has round ones."""
        free = self._problem.free
        if not found or any(
            shape[name] > 1 and shape[name] % 2 for shape in found for name in free
        ):
            return None
        base = min(found, key=_volume)
        sizes: dict[str, int] = {}
        for name in free:
            size = max(base[name] - base[name] // 4 | 1, 3)
            while size in sizes.values():  # Equal sizes would hide an index that is mixed up.
                size += 2
            sizes[name] = size
        odd = base | sizes
        return odd if odd not in found and self._works(odd) else None

    def _works(self, shape: Shape) -> bool:
        return self._elements(shape) < math.inf and self._probe.works(shape)

    def _shrunk(self, shape: Shape, budget: int, alignment: int | None = None) -> Shape:
        """Halves the largest size again and again. With `alignment`, also one that is constant."""
        names = [name for name, value in shape.items() if type(value) is int]
        while names and (now := self._elements(shape)) > budget:
            name = max(names, key=lambda size: shape[size])
            step = self._step(name, alignment)
            least = 1 if alignment or name in self._problem.free else min(self._values(name))
            smaller = shape | {name: max(-(-shape[name] // (2 * step)) * step, least)}
            if smaller[name] < shape[name] and self._elements(smaller) < _WORTH_HALVING * now:
                shape = smaller
            else:
                names.remove(name)
        return shape

    def _step(self, name: str, alignment: int | None) -> int:
        """What the size has to be a multiple of."""
        if name in self._problem.free:
            return 1
        shared = math.gcd(*self._values(name)) or 1
        return math.gcd(shared, alignment) if alignment and shared > alignment else shared

    def _values(self, name: str) -> list[int]:
        return [own[name] for own in self._all if type(own.get(name)) is int]

    def _elements_with_values(self, shape: Shape) -> int | None:
        """None if its inputs can be made without values. Else about their largest's elements."""
        largest = _Largest()  # type: ignore[no-untyped-call]
        try:
            with largest, torch.device("meta"), Redirect("meta", pretending=False):
                self._task.make_inputs(**shape)
        except Exception:
            return largest.elements
        return largest.elements if largest.has_read else None

    def _can_be_counted(self, shape: Shape) -> bool:
        if self._probe.runs_on_meta or self._task.reference is None:
            needed = self._elements_with_values(shape)
            return needed is None or needed <= _MOST_WITH_VALUES
        return self._elements(shape) <= _MOST_WITH_VALUES

    def _fitting_the_gpu(self, by_size: list[Shape]) -> list[Shape]:
        """The judge holds all their inputs at once."""
        memory, kept = torch.cuda.mem_get_info()[1], []
        room = USABLE_MEMORY * memory
        for shape in by_size:
            if (size := self._probe.size(shape)) and size.gpu_bytes <= room:
                kept.append(shape)
                room -= size.gpu_bytes
        return kept or [ShapeSearch(self._probe, floors={}).fitting(by_size[0], memory)]

    def _note_gaps(self, checks: list[Shape], kinds: int) -> None:
        changed = {
            name: None
            for shape in checks
            for name, value in shape.items()
            if type(value) is int and value % self._step(name, None)
        }
        if changed:
            text = (
                f"The problem's own sizes are too large to check here, so the checks use a smaller "
                f"{', '.join(changed)}. A kernel must take its sizes from its arguments."
            )
            self.notes.append(Note("fewer_check_shapes", text))
        if (checked := len(set(map(_kind, checks)))) < kinds:
            text = f"Only {checked} of the {kinds} kinds of test that the problem has are checked."
            self.notes.append(Note("fewer_check_shapes", text))


class _Largest(TorchDispatchMode):
    """Finds the largest tensor. Code that reads a value is given 1, so that it goes on."""

    elements, has_read = 0, False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.has_read = True
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(tensor.numel() for tensor in tensors_in(result))])
        return result


def _distinct(shapes: list[Shape]) -> list[Shape]:
    return list({repr(sorted(shape.items())): shape for shape in shapes}.values())


def _volume(shape: Shape) -> int:
    return math.prod(max(value, 1) for value in shape.values() if type(value) is int)


def _kind(shape: Shape) -> tuple[tuple[str, object], ...]:
    """Its flags and words, which choose how the inputs are made. Text with digits is data."""
    return tuple(
        (name, value)
        for name, value in sorted(shape.items())
        if type(value) is bool or (isinstance(value, str) and not value[-1:].isdigit())
    )
