"""Grows each axis of a call until the candidate breaks, and asks what the original does there."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from flopsmith.protocol.domain import SizeLimit
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.runner import SizeReport
from flopsmith.worker.analysis.overflow import INT32_ELEMENTS
from flopsmith.worker.sizes.limits import limit_of_axis, limits_for, tightest
from flopsmith.worker.sizes.probes import (
    CannotFollow,
    Fault,
    Place,
    Probe,
    Prober,
    compiled,
    examine,
)
from flopsmith.worker.task import Shape
from flopsmith.worker.triton_api.offline import MAX_GRID_YZ

_CPU_SECONDS = 4.0
_MOST_ELEMENTS = 2**36
"""In one tensor. No card holds more."""
_MOST_REFUSED_SIZES = 4
"""In a row, after which an axis is taken to grow no further."""
_ORDINARY_ELEMENTS = 5 * INT32_ELEMENTS
_ORDINARY_AXIS = 2**21
"""A fault that takes a larger tensor, or a longer axis for a grid, only limits the domain."""

Load = Callable[[], Callable[..., Any]]


@dataclass(frozen=True)
class _Finding:
    fault: Fault
    axis: str
    below: int
    """The last size before the fault."""
    probe: Probe
    limits: list[SizeLimit]

    def shape(self, size: int) -> Shape:
        return self.probe.shape | {self.axis: size}

    @property
    def size(self) -> int:
        return int(self.probe.shape[self.axis])


class SizeSearch:
    def __init__(self, prober: Prober, candidate: Load, original: Load | None) -> None:
        """`original` is None if it is plain PyTorch, which is right at any size."""
        self._prober, self._load_candidate, self._load_original = prober, candidate, original
        self._findings: list[_Finding] = []
        self._bases: list[Probe] = []
        """The calls whose axes are grown: the task's, and the first to reach any other kernel."""
        self._is_whole = True

    def run(self, shapes: list[Shape]) -> SizeReport:
        self._function = self._load_candidate()
        self._bases = [base for shape in shapes if (base := self._base(shape))]
        # The first calls pay for imports.
        self._deadline = time.process_time() + _CPU_SECONDS
        for base in self._bases:  # The list grows meanwhile.
            self._explore(base)
        limits: list[SizeLimit] = []
        original = self._load_original() if self._load_original and self._findings else None
        for finding in self._findings:
            verdict = _against(finding, self._prober, original) if original else "limit"
            if verdict == "refuse":
                return SizeReport(self._failure(finding))
            limits += finding.limits if verdict == "limit" else []
        return SizeReport(None, tightest(limits), self._is_whole)

    def _base(self, shape: Shape) -> Probe | None:
        try:
            probe = self._prober.call(self._function, shape, is_transposed=False)
        except CannotFollow:
            probe = None
        self._is_whole &= bool(probe and probe.runs and _axes(shape))
        return probe if probe and probe.runs else None

    def _explore(self, base: Probe) -> None:
        earlier = len(self._findings)
        for is_transposed in (False, True):
            wraps = any(found.fault.kind == "offset" for found in self._findings[earlier:])
            if is_transposed and (wraps or all(tensor.dim() < 2 for tensor in base.tensors)):
                break
            for axis in _axes(base.shape):
                try:
                    self._walk(base, axis, is_transposed)
                except CannotFollow:
                    self._is_whole = False

    def _walk(self, base: Probe, axis: str, is_transposed: bool) -> None:
        """Goes on past a fault, and past a size that is refused: a host may choose by size."""
        known: set[Place] = set()
        last, size = base, int(base.shape[axis])
        taken, refused = [size], list[Probe]()
        while len(refused) < _MOST_REFUSED_SIZES and size < 2**40:
            if time.process_time() > self._deadline:
                raise CannotFollow
            size = _next_size(int(base.shape[axis]), size, last, is_transposed)
            probe = self._prober.call(self._function, base.shape | {axis: size}, is_transposed)
            if probe.largest > _MOST_ELEMENTS:
                break
            if not examine(probe, known).runs:
                refused.append(probe)
                continue
            faults = [f for f in probe.faults if f.kind == "offset" or not is_transposed]
            doubled = dict(self._doubled(probe)) if faults else {}
            for fault in dict.fromkeys(faults):
                limits = limits_for(fault, probe, doubled)
                self._findings.append(_Finding(fault, axis, last.shape[axis], probe, limits))
            known |= {fault.place for fault in probe.faults}
            reached = {name for known_base in self._bases for name in known_base.kernels}
            if probe.kernels - reached and probe.largest < INT32_ELEMENTS and not is_transposed:
                self._bases.append(probe)
            last, refused, taken = probe, [], [*taken, size]
        if refused and refused[0].arguments and not is_transposed:
            self._find_the_end(base, axis, [*taken, refused[0].shape[axis]])

    def _find_the_end(self, base: Probe, axis: str, sizes: list[int]) -> None:
        """The last of `sizes` is refused. The others were not compiled, and so may be too."""

        def at(size: int) -> Probe:
            probe = self._prober.call(self._function, base.shape | {axis: size}, False)
            return compiled(probe)

        def is_refused(size: int) -> bool:
            return not at(size).runs

        first = bisect_left(sizes, True, 1, len(sizes) - 1, key=is_refused)
        between = range(sizes[first - 1] + 1, sizes[first])
        most = between.start + bisect_left(between, True, key=is_refused) - 1
        limits = limit_of_axis(axis, probe := at(most), dict(self._doubled(probe)))
        # The original may need a round size.
        beyond = Probe(base.shape | {axis: min(sizes[first], 2 * most)}, is_transposed=False)
        self._findings.append(
            _Finding(Fault("size", ("", None, axis), None), axis, most, beyond, limits)
        )

    def _doubled(self, probe: Probe) -> Iterator[tuple[str, Probe]]:
        for axis in _axes(probe.shape):
            shape = probe.shape | {axis: 2 * probe.shape[axis]}
            yield axis, self._prober.call(self._function, shape, probe.is_transposed)

    def _failure(self, finding: _Finding) -> Failure:
        fault, function = finding.fault, self._load_candidate()

        def fails(size: int) -> bool:
            probe = self._prober.call(function, finding.shape(size), finding.probe.is_transposed)
            return any(found.place == fault.place for found in examine(probe, set()).faults)

        sizes = range(finding.below + 1, finding.size)
        smallest = finding.shape(sizes.start + bisect_left(sizes, True, key=fails))
        where = ", ".join(f"{axis}={smallest[axis]}" for axis in _axes(smallest))
        kernel, _, part = fault.place
        if fault.kind == "grid":
            message = (
                f"`{kernel}` is launched on line {fault.line} with over {MAX_GRID_YZ:,} programs "
                f"on grid axis {part} from {where} on, which a card refuses. The original's grid "
                "takes that size. Put the long dimension on axis 0."
            )
            return Failure.of("grid_overflow", message, fault.line)
        layout = " with transposed inputs" * finding.probe.is_transposed
        message = (
            f"in `{kernel}`, the offset into `{part}` on line {fault.line} wraps in 32 bits from "
            f"{where} on{layout}, and reaches other memory. The original is right at that size. "
            "Cast with `.to(tl.int64)` before multiplying, or give such tensors a path that does."
        )
        return Failure.of("offset_overflow", message, fault.line)


def _axes(shape: Shape) -> list[str]:
    return [name for name, size in shape.items() if type(size) is int and size > 0]


def _next_size(base: int, size: int, last: Probe, only_offsets: bool) -> int:
    """Sizes are 4, 5, 6 or 7 times the base times a power of two, and sparse far from a limit."""
    power = base << (size // base).bit_length() - 1
    height = 0 if only_offsets else last.tallest
    # A tensor may grow with the square of an axis.
    if INT32_ELEMENTS / 4 < last.largest < 2 * INT32_ELEMENTS or 0.5 < height / MAX_GRID_YZ <= 1:
        return size + power // 4 if power >= 4 * base else 2 * power
    is_far = last.largest < INT32_ELEMENTS / 64 and height < MAX_GRID_YZ / 16
    return power * (4 if is_far else 2)


def _against(finding: _Finding, prober: Prober, original: Callable[..., Any]) -> str | None:
    """What follows from the original's conduct there: "refuse", "limit" or nothing."""
    kind, is_transposed = finding.fault.kind, finding.probe.is_transposed

    def at(size: int) -> Probe:
        probe = prober.call(original, finding.shape(size), is_transposed)
        return examine(compiled(probe), set())

    try:
        if kind == "size":
            probe = prober.call(original, finding.probe.shape, is_transposed)
            return "limit" if compiled(probe).runs else None
        here, further = at(finding.size), at(finding.size + finding.size // 4)
        if not here.runs or here.faults or any(f.kind == kind for f in further.faults):
            return None
        far = at(4 * finding.size)
    except CannotFollow:
        return "limit"
    if kind == "grid":
        is_sure = max(far.tallest, further.tallest) <= here.tallest
        return "refuse" if is_sure and finding.below < _ORDINARY_AXIS else "limit"
    # Two offsets that are each below 2^31 get a little past it with no care taken.
    takes_care = here.largest > INT32_ELEMENTS and (here.is_wide or (far.runs and not far.faults))
    is_ordinary = finding.probe.amounts[finding.fault.place] <= _ORDINARY_ELEMENTS
    is_ordinary &= finding.size < INT32_ELEMENTS // 2 or len(_axes(finding.probe.shape)) == 1
    is_supported = here.passes_a_column_stride or not is_transposed
    return "refuse" if takes_care and is_ordinary and is_supported else "limit"
