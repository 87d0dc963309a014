"""One call at any size, on tensors without values: what it launches, and what would go wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flopsmith.worker.analysis.dry_run import candidate_line, needs_data
from flopsmith.worker.analysis.overflow import INT32_ELEMENTS, can_run, offsets_of
from flopsmith.worker.runtime.calls import flatten
from flopsmith.worker.task import Shape
from flopsmith.worker.tensors import Arguments, map_tensors, span, tensors_in
from flopsmith.worker.triton_api.front_end import Launches, LazyLaunch
from flopsmith.worker.triton_api.hooks import tensor_behind
from flopsmith.worker.triton_api.offline import MAX_GRID_YZ

_MAX_LAUNCHES = 1024

Place = tuple[str, int | None, str | int]
"""A kernel, the line that launches it, and one of its tensors by name or an axis of its grid."""


class CannotFollow(BaseException):
    """Not an `Exception`, so that the handlers of the code under test let it through."""


@dataclass(frozen=True)
class Fault:
    kind: Literal["offset", "grid", "size"]
    """With "size", the host code or the compiler refuses an axis of that length."""
    place: Place
    line: int | None


@dataclass
class Probe:
    shape: Shape
    is_transposed: bool
    arguments: Arguments = ()
    launches: list[LazyLaunch] = field(default_factory=list)
    runs: bool = False
    """False if the task, the host code or the compiler refuses this size."""
    faults: list[Fault] = field(default_factory=list)
    is_wide: bool = False
    """Some offset is past 2^31, and is computed in 64 bits."""

    @property
    def amounts(self) -> dict[Place, int]:
        """The elements that each launch's tensors span, and its programs on grid axes 1 and 2."""
        found: dict[Place, int] = {}
        for launch in self.launches:
            own: dict[str | int, int] = {1: launch.grid[1], 2: launch.grid[2]}
            own |= {name: span_of(tensor) for name, tensor in _tensors_of(launch)}
            for part, amount in own.items():
                place = (launch.kernel.name, launch.line, part)
                found[place] = max(amount, found.get(place, 0))
        return found

    @property
    def kernels(self) -> set[str]:
        return {launch.kernel.name for launch in self.launches}

    @property
    def tensors(self) -> list[Tensor]:
        launched = [tensor for launch in self.launches for _, tensor in _tensors_of(launch)]
        return [*tensors_in(self.arguments), *launched]

    @property
    def largest(self) -> int:
        return max(map(span_of, self.tensors), default=0)

    @property
    def tallest(self) -> int:
        """The most programs on axis 1 or 2 of any grid."""
        return max((max(launch.grid[1:]) for launch in self.launches), default=1)

    @property
    def passes_a_column_stride(self) -> bool:
        """Whether a kernel is told of a last stride other than 1."""
        return any(
            tensor.dim() and 1 != tensor.stride(-1) == value
            for launch in self.launches
            for _, tensor in _tensors_of(launch)
            for _, value in launch.arguments
            if type(value) is int
        )


def span_of(tensor: Tensor) -> int:
    return span(tensor.shape, tensor.stride())


def _tensors_of(launch: LazyLaunch) -> list[tuple[str, Tensor]]:
    behind = ((name, tensor_behind(argument)) for name, argument in launch.arguments)
    return [(name, tensor) for name, tensor in behind if tensor is not None]


class Prober:
    """Makes the task's calls. Use it while `launches` is installed."""

    def __init__(self, make_inputs: Callable[..., Any]) -> None:
        self.launches = Launches(self._add, candidate_line)
        self._make_inputs = make_inputs
        self._made: list[LazyLaunch] = []

    def call(self, function: Callable[..., Any], shape: Shape, is_transposed: bool) -> Probe:
        """Runs only host code. Raises `CannotFollow` if that needs values."""
        self._made = []
        probe = Probe(shape, is_transposed, launches=self._made)
        try:
            with torch.device("meta"), _OnMeta():
                probe.arguments = flatten(self._make_inputs(**shape))
            if is_transposed:
                probe.arguments = map_tensors(_transposed, probe.arguments)
            function(*probe.arguments)
            probe.runs = True
        except Exception as error:
            if needs_data(error):
                raise CannotFollow from error
        return probe

    def _add(self, launch: LazyLaunch) -> None:
        self._made.append(launch)
        if len(self._made) > _MAX_LAUNCHES:
            raise CannotFollow


def compiled(probe: Probe) -> Probe:
    """The probe, which no longer `runs` if one of its launches could not be made."""
    launches = (launch for launch in probe.launches if not launch.is_alternative)
    probe.runs = probe.runs and all(map(_runnable_ttir, launches))
    return probe


def _runnable_ttir(launch: LazyLaunch) -> str | None:
    with _reading_ttir():
        ttir = launch.kernel.ttir if max(launch.grid) < 2**31 else None
        return ttir if ttir and can_run(ttir) else None


@contextmanager
def _reading_ttir() -> Iterator[None]:
    """Gluon has none, and a form that we cannot read is not the kernel's fault."""
    try:
        yield
    except Exception as error:
        raise CannotFollow from error


def examine(probe: Probe, known: set[Place]) -> Probe:
    """Fills in the probe's faults, but for those at `known` places."""
    for launch in probe.launches if probe.runs else ():
        site = (launch.kernel.name, launch.line)
        large = [name for name, tensor in _tensors_of(launch) if span_of(tensor) > INT32_ELEMENTS]
        is_open = any((*site, name) not in known for name in large) and not launch.is_alternative
        tall = [a for a in (1, 2) if launch.grid[a] > MAX_GRID_YZ and (*site, a) not in known]
        if not (is_open or tall):
            continue
        if (ttir := _runnable_ttir(launch)) is None:
            if launch.is_alternative:  # The autotuner passes over such a config.
                continue
            probe.runs, probe.faults = False, []
            break
        probe.faults += [Fault("grid", (*site, axis), launch.line) for axis in tall]
        if is_open:
            with _reading_ttir():
                offsets = offsets_of(ttir, launch.grid, launch.arguments)
            probe.is_wide |= offsets.is_wide
            for slot, line in offsets.wraps:
                if (place := (*site, launch.arguments[slot][0])) not in known:
                    probe.faults.append(Fault("offset", place, line))
    return probe


def _transposed(tensor: Tensor) -> Tensor:
    """The same sizes, with the last two axes swapped in memory."""
    return tensor.mT.contiguous().mT if tensor.dim() > 1 and tensor.is_contiguous() else tensor


class _OnMeta(TorchFunctionMode):
    """Keeps a task that names the CPU from allocating there."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "generator"}
        return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
