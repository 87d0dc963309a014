"""Grows a call that is too small to time along its batch, until it fills the card."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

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
_MOST_AXES = 3
_MOST_TRIES = 3
_STEP_BACK = 4


class _Batch(NamedTuple):
    axis: str
    targets: tuple[str, ...] = ()
    """If it counts a scatter's indices, the axes that those may go into."""

    def at(self, own: Shape, size: int) -> Shape:
        """The sizes that change. The indices fill the same share of their smallest target."""
        room = min((own[axis] for axis in self.targets), default=0) * size // own[self.axis]
        return {axis: max(own[axis], room) for axis in self.targets} | {self.axis: size}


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
        for batch in list(self._batches(signature, checked))[:_MOST_AXES]:
            doubled = checked | batch.at(own, 2 * own[batch.axis])
            if not probe.has_gpu and not probe.is_sound(doubled):
                continue
            shape = self._filling(own, batch)
            if shape and (not probe.has_gpu or probe.is_sound(shape)):
                return shape
        return None

    def _batches(self, signature: Signature, checked: Shape) -> Iterator[_Batch]:
        """A scatter's rows, if its indices stay distinct. Then the first tensor's leading axes."""
        spec = signature.spec
        weights = list(parts(TensorSpec, spec.module))
        # A longer tensor of indices repeats them, and two stores to one place are a race.
        places = self._probe.found(checked).changed
        changed = [tensor for at, tensor in enumerate(spec.inputs) if at in places]
        indices = [tensor for tensor in spec.inputs if _may_scatter(tensor, changed)]
        others = [tensor for tensor in spec.inputs if tensor not in indices]
        yield from filter(None, [_scattered_rows(indices, others, weights)])
        sizes = spec.inputs[0].shape if spec.inputs else ()
        for size in sizes[:-1] or sizes:
            is_taken = any(size in tensor.shape for tensor in (*weights, *indices))
            if isinstance(size, AxisSize) and sizes.count(size) == 1 and not is_taken:
                yield _Batch(size.axis)

    def _filling(self, own: Shape, batch: _Batch) -> Shape | None:
        size = 1 << own[batch.axis].bit_length()
        while (
            size < _INPUT_BYTES and 0 < self._input_bytes(own | batch.at(own, size)) < _INPUT_BYTES
        ):
            size *= 2
        for _ in range(_MOST_TRIES):
            shape = own | batch.at(own, size)
            if size <= own[batch.axis] or self._probe.elements(shape) is None:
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


def _may_scatter(tensor: TensorSpec, changed: list[TensorSpec]) -> bool:
    """Whether it holds indices that may say where stores go, unlike a gather's into `out`."""
    if not isinstance(tensor.fill, Recorded):
        return isinstance(tensor.fill, Counting) and bool(changed)
    is_a_permutation = any(AxisSize(axis) in tensor.shape for axis in tensor.fill.distinct_below)
    rank = len(tensor.shape)
    return any(is_a_permutation or out.shape[:rank] != tensor.shape for out in changed)


def _scattered_rows(
    indices: list[TensorSpec], others: list[TensorSpec], weights: list[TensorSpec]
) -> _Batch | None:
    """Only where each index has a row of data, which offsets such as `cu_seqlens` have not."""
    shapes = {tensor.shape for tensor in indices}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or not isinstance(shape[0], AxisSize):
        return None
    leading = [tensor.shape[0] for tensor in others if tensor.shape]
    targets: list[str] = []
    for tensor in indices:
        if isinstance(tensor.fill, Counting):
            targets += [size.axis for size in leading if isinstance(size, AxisSize)]
        elif isinstance(tensor.fill, Recorded) and tensor.fill.distinct_below:
            targets += tensor.fill.distinct_below
        else:
            return None
    grown = {shape[0], *map(AxisSize, targets)}
    if shape[0] not in leading or any(grown.intersection(weight.shape) for weight in weights):
        return None
    return _Batch(shape[0].axis, tuple(axis for axis in targets if axis != shape[0].axis))
