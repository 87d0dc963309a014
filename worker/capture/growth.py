"""Grows a call that is too small to time along its batch, until it fills the card."""

from collections.abc import Callable, Iterator

from flopsmith.protocol.calls import AxisSize, Counting, Recorded, TensorSpec, parts
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.worker.capture.codegen import Signature
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.task import Shape
from flopsmith.worker.tensors import tensors_in

_SHORTEST_US = 2.0
"""Less work than this is lost in the time of a launch."""
_LONGEST_US = 500.0
_INPUT_BYTES = 2**25
_USUAL_BYTES_PER_S, _USUAL_FLOPS = 3e12, 5e14
"""For a card outside the table."""
_MOST_AXES = 2
_MOST_TRIES = 3
_STEP_BACK = 4


class Growth:
    def __init__(self, probe: Probe, card: Card, dry_run: Callable[[Shape], DryRun]) -> None:
        """`dry_run` compiles the original at a shape."""
        self._probe, self._card, self._dry_run = probe, card, dry_run

    def is_too_small(self, shape: Shape) -> bool:
        if self._input_bytes(shape) >= _SHORTEST_US * self._bytes_per_us:
            return False
        dry_run = self._dry_run(shape)
        return dry_run.failure is None and self._least_us(dry_run) < _SHORTEST_US

    def grown(self, signature: Signature, checked: Shape) -> Shape | None:
        """Its largest shape with a larger batch, if the original takes one. `checked` is small."""
        own, probe = signature.shapes[0], self._probe
        probe.needs_finite = True
        for axis in list(self._batch_axes(signature, checked))[:_MOST_AXES]:
            if not probe.has_gpu and not probe.is_sound(checked | {axis: 2 * own[axis]}):
                continue
            shape = self._filling(own, axis)
            if shape and (not probe.has_gpu or probe.is_sound(shape)):
                return shape
        return None

    def _batch_axes(self, signature: Signature, checked: Shape) -> Iterator[str]:
        """The first tensor's leading axes, less those of weights and of a scatter's indices."""
        spec = signature.spec
        weights = list(parts(TensorSpec, spec.module))
        # A longer tensor of indices repeats them, and two stores to one place are a race.
        scatters = bool(self._probe.found(checked).changed)
        indices = [t for t in spec.inputs if isinstance(t.fill, Recorded | Counting) and scatters]
        sizes = spec.inputs[0].shape if spec.inputs else ()
        for size in sizes[:-1] or sizes:
            is_taken = any(size in tensor.shape for tensor in (*weights, *indices))
            if isinstance(size, AxisSize) and sizes.count(size) == 1 and not is_taken:
                yield size.axis

    def _filling(self, own: Shape, axis: str) -> Shape | None:
        size = 1 << own[axis].bit_length()
        while size < _INPUT_BYTES and 0 < self._input_bytes(own | {axis: size}) < _INPUT_BYTES:
            size *= 2
        for _ in range(_MOST_TRIES):
            if size <= own[axis] or self._probe.elements(shape := own | {axis: size}) is None:
                return None
            dry_run = self._dry_run(shape)
            if dry_run.failure and dry_run.failure.code != "does_not_fit":
                return None
            if dry_run.gap:  # Only a real call can say more.
                return shape if self._probe.has_gpu else None
            if not dry_run.failure and self._least_us(dry_run) <= _LONGEST_US:
                programs = [launch.programs for launch in dry_run.launches]
                return shape if not programs or 2 * max(programs) >= self._card.units else None
            size //= _STEP_BACK
        return None

    def _input_bytes(self, shape: Shape) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self._probe.without_values(shape)))

    @property
    def _bytes_per_us(self) -> float:
        return (self._card.bytes_per_s or _USUAL_BYTES_PER_S) / 1e6

    def _least_us(self, dry_run: DryRun) -> float:
        size = sum(buffer.bytes for buffer in dry_run.buffers if buffer.role != "intermediate")
        flops_per_us = (self._card.matrix_flops or _USUAL_FLOPS) / 1e6
        return max(size / self._bytes_per_us, dry_run.matrix_flops / flops_per_us)
