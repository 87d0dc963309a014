"""Parts the axes that were equal in an example only by chance, and frees a batch of 1.

The recorder gives one name to equal sizes. Whether the original needs them equal shows only by
calling it with some of them larger, and with them smaller.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

from flopsmith.protocol import calls
from flopsmith.protocol.calls import AxisSize, CallSpec, Integer, Size, TensorSpec, parts
from flopsmith.worker.capture.codegen import Signature
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.capture.specs import axis_name, product_of, strides_in_terms_of
from flopsmith.worker.task import Shape

_MOST_TRIES = 16
"""For one axis."""
_ONE = Integer(1)

ProbeOf = Callable[[Signature], AbstractContextManager[Probe]]
"""Drafts a task that makes a signature's calls."""


class _Slot(NamedTuple):
    """A place that holds a size: an axis of a tensor, or with no axis an integer argument."""

    place: int
    """Among the spec's tensors, or among its integers."""
    axis: int | None


def square_tensor(spec: CallSpec) -> str | None:
    """The name of a tensor with two axes that are one, perhaps only by chance."""
    for tensor in spec.inputs:
        if any(tensor.shape.count(size) > 1 for size in tensor.shape if isinstance(size, AxisSize)):
            return tensor.name
    return None


def untie(signature: Signature, probe_of: ProbeOf, frees_batch: bool) -> None:
    """Gives the signature an axis for each size that the original lets differ from the others."""
    if signature.spec.grid or signature.call.behaviour.is_empty:
        return
    sizes: list[Size] = [AxisSize(axis.name) for axis in signature.spec.axes]
    waiting = [size for size in (*sizes, *[_ONE] * frees_batch) if _is_in_doubt(signature, size)]
    if not waiting:
        return
    with probe_of(signature) as probe:
        small = ShapeSearch(probe, signature.spec.floors).small(signature.shapes[0])
        if small is None or probe.found(small).strays:
            return
    for size in waiting:
        for moved in itertools.islice(_choices(signature.spec, size), _MOST_TRIES):
            parted, name = _parted(signature, size, moved)
            base = small | {name: value_of(size, small)} if name else small
            with probe_of(parted) as probe:
                if not all(map(probe.is_sound, _trials(parted.spec, base, size, name))):
                    continue
            signature.spec, signature.calls, small = parted.spec, parted.calls, base
            halves = [size, AxisSize(name)] if name and size != _ONE else []
            waiting += [half for half in halves if _is_in_doubt(signature, half)]
            break


def _trials(spec: CallSpec, base: Shape, size: Size, name: str | None) -> list[Shape]:
    """The new axis below and above the old. One that is merely too long breaks nothing."""
    if not isinstance(size, AxisSize):
        return [base | {name: 3}] if name else []
    value, varied = base[size.axis], name or size.axis
    smaller = base | {varied: value // 2}
    if value // 2 < max(spec.floors[varied], 1) and name:
        smaller = base | {size.axis: 2 * value}
    return [smaller, base | {varied: 2 * value}]


def _integers(spec: CallSpec) -> list[Size]:
    found: list[Size] = []

    def note(part: object) -> object:
        found.extend([part] if isinstance(part, Size) else [])
        return part

    calls.mapped(spec, (TensorSpec, Size), note)
    return found


def _slots(spec: CallSpec, size: Size) -> tuple[list[_Slot], list[_Slot]]:
    """Where the size stands: in tensors, and as an argument."""
    tensors = enumerate(parts(TensorSpec, spec))
    axes = [_Slot(at, n) for at, t in tensors for n, own in enumerate(t.shape) if own == size]
    return axes, [_Slot(at, None) for at, own in enumerate(_integers(spec)) if own == size]


def _is_in_doubt(signature: Signature, size: Size) -> bool:
    """Two tensors mostly share a size for a reason. Two axes of one tensor seldom do."""
    axes, integers = _slots(signature.spec, size)
    if size == _ONE:  # An argument of 1 may be that size or a flag, and nothing tells which.
        return _Slot(0, 0) in axes and not integers
    return bool(axes) and (bool(integers) or len({slot.place for slot in axes}) < len(axes))


def _choices(spec: CallSpec, size: Size) -> Iterator[frozenset[_Slot]]:
    """Sets of slots that may be an axis of their own, the likeliest first."""
    axes, integers = _slots(spec, size)
    tensors = list(parts(TensorSpec, spec))
    vectors = {slot for slot in axes if len(tensors[slot.place].shape) == 1}
    indices = {slot for slot in vectors if "float" not in tensors[slot.place].dtype}
    leading = {slot for slot in axes if slot.axis == axes[0].axis} - vectors
    alike = {slot for slot in leading if tensors[slot.place].shape == tensors[axes[0].place].shape}
    groups = [leading | indices, leading, leading | vectors, alike | indices, {axes[0]}]
    if size != _ONE:
        last = [slot for slot in axes if slot not in vectors][-1:]
        groups += [{*last}, {*last} | vectors]
    extras = [set[_Slot](), *({slot} for slot in integers[:3])]
    found = [frozenset(group | extra) for group in groups if group for extra in extras]
    if size == _ONE:
        return iter(dict.fromkeys(found))
    # All tensors on one side leave only arguments on the other, which then are no sizes.
    found = [moved for moved in found if not moved >= {*axes}]
    return iter(dict.fromkeys([*found, *[frozenset(integers)] * bool(integers)]))


def _parted(
    signature: Signature, size: Size, moved: frozenset[_Slot]
) -> tuple[Signature, str | None]:
    """The signature with a new axis, and its name. None if only arguments became constants."""
    spec, (axes, integers) = signature.spec, _slots(signature.spec, size)
    tensors, name = list(parts(TensorSpec, spec)), None
    if not moved.isdisjoint(axes):
        # The slot that gave the axis its name keeps it.
        named = integers[0] if integers and _is_named_by_an_argument(spec, size) else axes[0]
        if size != _ONE and named in moved:
            moved = frozenset({*axes, *integers} - moved)
        first = next(slot for slot in axes if slot in moved)
        name = axis_name(f"{tensors[first.place].name}_{first.axis}", signature.call.shape)
    made = [
        replace(
            call,
            spec=_with_axis(call.spec, call.shape, size, moved, name),
            shape=_with_value(call.shape, spec, size, moved, name),
        )
        for call in signature.calls
    ]
    whole = _with_axis(spec, signature.call.shape, size, moved, name)
    return Signature(signature.name, whole, made), name


def _is_named_by_an_argument(spec: CallSpec, size: Size) -> bool:
    given = (*spec.args.entries, *spec.kwargs.entries)
    return isinstance(size, AxisSize) and (size.axis, size) in given


def _with_value(
    shape: dict[str, int | float],
    spec: CallSpec,
    size: Size,
    moved: frozenset[_Slot],
    name: str | None,
) -> dict[str, int | float]:
    """In the order of the new axes, which is the order in which the tensors have them."""
    if name is None:
        return shape
    order = [axis.name for axis in _with_axis(spec, shape, size, moved, name).axes]
    values = shape | {name: value_of(size, shape)}
    return {key: values[key] for key in order} | values


def _with_axis(
    spec: CallSpec, shape: Shape, size: Size, moved: frozenset[_Slot], name: str | None
) -> CallSpec:
    """With the new axis in the slots `moved`, and with strides and counts that follow it."""
    new = AxisSize(name) if name else Integer(value_of(size, shape))
    tensor_places, integer_places = itertools.count(), itertools.count()
    derived: dict[int, Size] = {}

    def change_tensor(tensor: TensorSpec) -> TensorSpec:
        at, numbers = next(tensor_places), [value_of(own, shape) for own in tensor.shape]
        sizes = tuple(new if (at, n) in moved else own for n, own in enumerate(tensor.shape))
        steps = [math.prod(numbers[n + 1 :]) for n in range(len(numbers))]
        steps = [value_of(stride, shape) for stride in tensor.strides] if tensor.strides else steps
        strides = strides_in_terms_of(sizes, numbers, steps)
        for number, own in (*zip(steps, strides, strict=True), (math.prod(numbers), None)):
            derived.setdefault(number, own or product_of(*sizes))
        return replace(tensor, shape=sizes, strides=tensor.strides and strides)

    def change_integer(part: object) -> object:
        if not isinstance(part, Size):
            return part
        if (next(integer_places), None) in moved:
            return new
        is_derived = isinstance(part, calls.Product | calls.Padded)
        return derived.get(value_of(part, shape), part) if is_derived else part

    changed = calls.mapped(spec.with_tensors(change_tensor), (TensorSpec, Size), change_integer)
    if name is None:
        return changed
    floors = spec.floors | {name: spec.floors[size.axis] if isinstance(size, AxisSize) else 0}
    in_tensors = (tensor.shape for tensor in parts(TensorSpec, changed))
    order = dict.fromkeys([*(own.axis for own in parts(AxisSize, tuple(in_tensors))), *floors])
    return replace(changed, axes=tuple(calls.Axis(axis, floors[axis]) for axis in order))


def value_of(size: Size, shape: Shape) -> int:
    match size:
        case AxisSize(axis):
            return int(shape[axis])
        case calls.Product(factors):
            return math.prod(value_of(factor, shape) for factor in factors)
        case calls.Padded(inner, padding):
            return value_of(inner, shape) + padding
    return size.value
