"""Calls the original of a task that is still being written, to see which shapes it takes."""

import json
import math
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.worker.arena import outline
from flopsmith.worker.modules import placed_summary, write_files
from flopsmith.worker.operators import role_of
from flopsmith.worker.referee import steadiness
from flopsmith.worker.referee.oracle import OriginalFailed, OriginalRunner, expect
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Shape, Task, most_check_bytes
from flopsmith.worker.task_folder import read_folder
from flopsmith.worker.tensors import Arguments, tensors_in

_MOST_META_OPERATORS = 3000
"""A recurrent network has tens of thousands without values, and following them takes seconds."""
_COPIES_OF_INPUTS, _COPIES_OF_OUTPUTS, _COPIES_OF_INTERMEDIATES = 14, 14, 8
"""In the referee and two runners together. A runner keeps every intermediate of a checked call."""
USABLE_MEMORY = 0.75
"""The rest is for a third runner, the libraries' workspaces and fragmentation."""
_AFFORDABLE_SECONDS = 1.0
_ELEMENTS_A_SECOND = {"interpreted": 2**17, "gpu": 2**25}
"""Estimates: for a candidate with no GPU, and for copies to a runner's GPU."""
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


class CallSize(NamedTuple):
    elements: int
    """In the inputs and outputs."""
    most_elements: int
    """That such a call may have in CHECK."""
    gpu_bytes: int
    """An estimate of all that the judge holds while it times the call."""


@dataclass
class ProbeResult:
    """What the original did at one shape. All is empty for a shape that was not tried."""

    seconds: float = 0.0
    changed: set[int] = field(default_factory=set)
    """The inputs that it changed, in the order of `tensors_in`."""
    has_integers: bool = False
    """Whether it returned any, or changed an input that holds some."""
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
        self._task, self._device, self.has_gpu = task, device, device == "cuda"
        self.is_interpreted = not (self.has_gpu or task.reference)
        self._deadline = time.monotonic() + seconds
        self._halfway = self._deadline - seconds / 2
        self._sizes: dict[str, CallSize | None] = {}
        self._most_slow_elements = math.inf
        self._results: dict[str, ProbeResult] = {}
        self._repeated: set[object] = set()
        self.runs_on_meta = task.reference is not None
        self.needs_finite = True
        """An original that meets a shape it was not written for reads or leaves poison."""
        self.last_error = "it has no shape that is small enough to check"

    def found(self, shape: Shape) -> ProbeResult:
        return self._results.setdefault(json.dumps(shape), ProbeResult())

    def size(self, shape: Shape) -> CallSize | None:
        """Found without values. None for a shape that is plainly no use."""
        if (key := json.dumps(shape)) not in self._sizes:
            self._sizes[key] = self._measure(shape)
        return self._sizes[key]

    def without_values(self, shape: Shape) -> Arguments:
        """The arguments on the meta device. Empty for a shape that `make_inputs` refuses."""
        try:
            return self._task.draw(shape, 0, "meta")
        except Exception as error:
            self._fails(placed_summary(error))
            return ()

    def elements(self, shape: Shape) -> int | None:
        size = self.size(shape)
        return size and size.elements

    def works(self, shape: Shape) -> bool:
        """Whether the original has one answer there. If not, `last_error` says why."""
        elements, found = self.elements(shape) or 0, self.found(shape)
        if (began := time.monotonic()) > self._deadline:
            return self._fails("no time was left to try it; raise --timeout")
        if elements > (most := self._most_elements(shape)):
            return self._fails(f"it has over {most} elements")
        try:
            arguments = self._task.draw(shape, secrets.randbits(63), self._device)
            expected = expect(self._task, arguments, own_error=False)
            found.seconds, found.changed = time.monotonic() - began, set(expected.mutated)
            results = [standard.reference for standard in expected.standards]
            found.has_integers = any(not result.is_floating_point() for result in results)
            if self.needs_finite and not expected.finite:
                return self._fails("its result is not finite")
            if steadiness.is_emptied(arguments, results):
                return self._fails("its result is empty")
            self._require_steady(shape, arguments, expected)
        except Exception as error:
            if isinstance(error.__cause__, Refused) and error.__cause__.kind == "timeout":
                self._most_slow_elements = elements // 2
            is_explained = isinstance(error, OriginalFailed)
            return self._fails(str(error) if is_explained else placed_summary(error))
        # That an example's call changes nothing is a result too, as for padding.
        return bool(expected.standards or "example_call" in shape) or self._fails(
            "its call returns no tensor, and changes none that holds random data. If it "
            "changes only rare values, name a function that also returns that tensor"
        )

    def is_sound(self, shape: Shape) -> bool:
        """Whether it `works`, and the original reads nothing outside its tensors."""
        return bool(self.elements(shape)) and self.works(shape) and not self.found(shape).strays

    def agree(self, shape: Shape, other: Shape) -> bool:
        """Whether two ways to make one call give the same results. `shape` is one that `works`."""
        seed = secrets.randbits(63)
        try:
            draws = (self._task.draw(way, seed, self._device) for way in (shape, other))
            one, two = (expect(self._task, arguments, own_error=False) for arguments in draws)
        except Exception:
            return False
        self.found(other).seconds = self.found(shape).seconds
        return steadiness.are_alike(one, two)

    def rounded(self, shapes: list[Shape]) -> dict[str, str]:
        """The integer dtypes that a Triton original makes by rounding floats, and how."""
        kinds = {shape.get("call"): shape for shape in shapes if self.found(shape).has_integers}
        if not (kinds and self.original) or self._task.reference:
            return {}
        inputs = [outline(self._task.draw(shape, 0, self._device)) for shape in kinds.values()]
        return self.original.dry_run(inputs).rounded

    def interpreted_seconds(self, shape: Shape) -> float:
        return self.found(shape).seconds if self._device == "cpu" else 0

    def check_seconds(self, shape: Shape, recorded: float = 0.0) -> float:
        """About how long a check takes. `recorded` stands in for a shape that was not tried."""
        if self.is_interpreted:
            return self.found(shape).seconds or recorded
        limit = "gpu" if self.has_gpu else "interpreted"
        seconds = (self.elements(shape) or 0) / _ELEMENTS_A_SECOND[limit]
        return seconds + _GPU_CHECK_SECONDS * self.has_gpu

    def can_afford(self, shape: Shape, smaller: Shape, recorded: float) -> bool:
        """`smaller` is one that `works`. `recorded` is what the example's call at `shape` took."""
        if not self.has_gpu and recorded > 2 * _AFFORDABLE_SECONDS:  # Its launch was cut short.
            return False
        elements = self.elements(shape) or 0
        seconds = self.interpreted_seconds(smaller) * elements / (self.elements(smaller) or 1)
        has_time = seconds < _AFFORDABLE_SECONDS and time.monotonic() < self._halfway
        return has_time and elements <= self._most_elements(shape)

    def complaint(self, name: str) -> UsageError:
        return UsageError(f"{name} cannot be judged: {self.last_error}.")

    def _most_elements(self, shape: Shape) -> float:
        size = self.size(shape)
        return min(size.most_elements if size else math.inf, self._most_slow_elements)

    def _fails(self, reason: str) -> bool:
        self.last_error = reason[:600].rstrip(".")
        return False

    def _require_steady(self, shape: Shape, arguments: Arguments, expected: Expected) -> None:
        # The interpreter has no races, so there a kind of call is random at all shapes or at none.
        kind = shape.get("call"), shape.get("gradients")
        if self.has_gpu or kind not in self._repeated or steadiness.may_hide_strays(expected):
            steadiness.require_repeatable(self._task, arguments, expected)
            self._repeated.add(kind)
        if self._task.reference is None and (original := self.original):
            until = self._halfway if self.has_gpu else 0
            steadiness.require_configs_agree(self._task, original, arguments, expected, until)
            if steadiness.reads_out_of_bounds(original, arguments, expected):
                self.found(shape).strays = True

    def _measure(self, shape: Shape) -> CallSize | None:
        if not (arguments := self.without_values(shape)):
            return None
        inputs = tensors_in(arguments)
        outputs, made = list[Tensor](), _Intermediates()  # type: ignore[no-untyped-call]
        if self.runs_on_meta and self._task.reference:
            try:
                with made:
                    outputs = tensors_in(self._task.reference(*arguments))
            except Exception:
                if self._sizes and made.operators <= _MOST_META_OPERATORS:
                    return None
                self.runs_on_meta = False  # Not even at its own shape, so it needs values.
        # Without values, some versions of PyTorch give an empty result where a real call raises.
        if self._sizes and steadiness.is_emptied(inputs, outputs):
            return None
        given, returned = (sum(tensor.nbytes for tensor in group) for group in (inputs, outputs))
        held = _COPIES_OF_INPUTS * given + _COPIES_OF_OUTPUTS * returned
        held += _COPIES_OF_INTERMEDIATES * max(made.bytes - returned, 0)
        elements = sum(tensor.numel() for tensor in (*inputs, *outputs))
        return CallSize(elements, most_check_bytes(arguments) // 4, held)


class _Intermediates(TorchDispatchMode):
    """Adds up the bytes that a call's operators write, and ends a call that has too many."""

    operators = bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if role_of(func) != "view":
            self.operators += 1
            self.bytes += sum(tensor.nbytes for tensor in tensors_in(result))
        if self.operators > _MOST_META_OPERATORS:
            raise OverflowError
        return result
