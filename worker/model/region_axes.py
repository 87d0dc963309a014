"""Finds the sizes of a region's inputs that may be others, by calling it with others."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from typing import NamedTuple

import torch
from torch import Tensor

from flopsmith.worker.model.region_call import TARGET, RegionCall, Unfit
from flopsmith.worker.model.region_counters import counter_ranges
from flopsmith.worker.model.region_interface import Input, Interface, interface_of
from flopsmith.worker.model.region_listing import Listing
from flopsmith.worker.model.region_probe import Probe, probe
from flopsmith.worker.model.region_support import strided
from flopsmith.worker.tensors import dimension_order, is_finite, sample, tensors_in

_RAGGED = 133
"""More than two tiles or chunks of 64, and divided by none."""
_RAGGED_BATCH = 3
_STEPS = (16, 64, 256)
_MOST_AXES = 3
_MOST_SUBSETS = 16
_ROOM_TO_GROW = 4
_MOST_GROWN_BYTES = 2**26
_MOST_PADDING = 16
_MASKED = -9e3

Dimension = tuple[str, int]
"""A tensor's path, and one of its dimensions."""


class Size(NamedTuple):
    """A number, and the free axis that is added to it."""

    number: int
    axis: str = ""

    def __str__(self) -> str:
        if self.axis and self.number:
            return f"{self.axis} {'+' if self.number > 0 else '-'} {abs(self.number)}"
        return self.axis or str(self.number)

    def at(self, shape: dict[str, int]) -> int:
        return self.number + shape.get(self.axis, 0)


@dataclass(frozen=True)
class Axis:
    name: str
    real: int
    usual: int
    """For the checks."""
    low: int
    high: int
    step: int = 1


@dataclass
class Layouts:
    """The shapes and strides of a call's inputs, in terms of its free axes."""

    tensors: dict[str, Tensor]
    axes: list[Axis] = field(default_factory=list)
    free: dict[Dimension, Size] = field(default_factory=dict)
    may_be_empty: set[str] = field(default_factory=set)
    """The masks for whose empty rows, as padding on the left gives, the result is finite."""

    def values(self, which: str) -> dict[str, int]:
        return {axis.name: getattr(axis, which) for axis in self.axes}

    def shape(self, path: str) -> list[Size]:
        real = enumerate(self.tensors[path].shape)
        return [self.free.get((path, at), Size(size)) for at, size in real]

    def strides(self, path: str) -> list[str] | None:
        """As source, with the same order and gaps. None if it is contiguous."""
        tensor, sizes = self.tensors[path], self.shape(path)
        if tensor.is_contiguous():
            return None
        found, free, free_size, extent = list(map(str, tensor.stride())), list[Size](), 1, 1
        for at in reversed(dimension_order(tensor.shape, tensor.stride())):
            if not (stride := tensor.stride(at)):
                continue
            if stride < extent:
                raise Unfit(f"the elements of its `{path}` overlap in memory")
            if stride % free_size and len(free) == 1 and stride - free_size < _MOST_PADDING:
                free = [free[0]._replace(number=free[0].number + stride - free_size)]
                free_size = stride
            elif stride % free_size:  # It is part of a tensor whose size does not follow the axis.
                free, free_size = [], 1
            factors = [f"({size})" if size.number else str(size) for size in free]
            found[at] = (
                " * ".join([*factors, *[str(stride // free_size)] * (stride > free_size)]) or "1"
            )
            if sizes[at].axis:
                free, free_size = [*free, sizes[at]], free_size * tensor.shape[at]
            extent = stride * tensor.shape[at]
        return found

    def placeholder(self, path: str, shape: dict[str, int]) -> Tensor:
        """With valid values, at other sizes."""
        real, sizes = self.tensors[path], [size.at(shape) for size in self.shape(path)]
        strides = [eval(text, {}, dict(shape)) for text in self.strides(path) or ()]
        own = [1 if strides and not strides[at] else size for at, size in enumerate(sizes)]
        made = real.new_full(own, int(real.dtype == torch.bool))
        if real.is_floating_point() and not (real.is_meta or is_mask(path, real)):
            some = sample(real, 0, 1024)
            made = some[torch.arange(made.numel(), device=real.device) % len(some)].view(own)
        return strided(made, sizes, strides) if strides else made


def is_mask(path: str, tensor: Tensor) -> bool:
    """Booleans, zeros and ones, or zeros and large negative numbers."""
    is_named = "mask" in path.lower()
    if tensor.is_meta or not tensor.dim() or tensor.itemsize == 1:
        return tensor.dim() > 0 and (tensor.dtype == torch.bool or (is_named and tensor.is_meta))
    values = sample(tensor, 0, 4096).float()
    if bool(((values == 0) | (values <= _MASKED)).all()) and tensor.is_floating_point():
        return is_named or bool(values.any())
    is_binary = bool(((values == 0) | (values == 1)).all())
    return is_binary and (is_named or (tensor.dim() > 1 and 0 < float(values.mean()) < 1))


class AxisSearch:
    """Batch and sequence axes come out free. A size of 1 stays, and so does a feature width."""

    def __init__(self, call: RegionCall, interface: Interface, listing: Listing) -> None:
        self.counters = counter_ranges(call, {}, interface.counters)
        self._call, self._interface, self._listing = call, interface, listing
        self.layouts = Layouts({one.path: call.parts.tensors[one.path] for one in interface.inputs})
        self.at_usual: Probe | None = None
        """A call at the `usual` sizes, if there is an axis."""
        self._masks = {path for path, t in self.layouts.tensors.items() if is_mask(path, t)}
        inputs = [one for one in interface.inputs if self._may_vary(one)]
        inputs.sort(key=lambda one: one.place[0] == TARGET)
        self._first = inputs[0].path if inputs else ""
        self._state = {one.path for one in inputs if self._is_state(one)}
        self._sizes = {
            (one.path, at): size
            for one in inputs
            for at, size in enumerate(self.layouts.tensors[one.path].shape)
            if size > 1 and not self._is_width(one.path, at)
        }
        of_state = {size for (path, _), size in self._sizes.items() if path in self._state}
        for size in sorted(set(self._sizes.values()), key=lambda n: (n not in of_state, -n)):
            if len(self.layouts.axes) < _MOST_AXES:
                any(self._try(*option) for option in self._options(size))
        for at in range(len(self.layouts.axes)):
            self._widen(at)
        self.layouts.axes.sort(key=lambda axis: axis.name != "batch")
        if self.layouts.axes and not self._works(self.layouts, self.layouts.values("low")):
            self.layouts.axes = [
                replace(axis, low=min(axis.usual, axis.real)) for axis in self.layouts.axes
            ]
        self.at_usual = self._works(self.layouts, self.layouts.values("usual"))
        self.layouts.may_be_empty = set(filter(self._takes_empty_rows, self._masks))

    def _takes_empty_rows(self, path: str) -> bool:
        """Not with gradients, which a library may leave undefined there."""
        mask = self.layouts.tensors[path]
        if mask.dtype != torch.bool or mask.dim() < 2 or mask.shape[-2] == 1:
            return False
        with suppress(Unfit):
            if not self._call.need_gradients:
                tensors = self._resized(self.layouts, self.layouts.values("usual"))
                empty = torch.zeros_like(tensors.get(path, mask))
                results = tensors_in(probe(self._call, tensors | {path: empty}).result)
                return bool(results) and all(not t.is_meta and is_finite(t) for t in results)
        return False

    def _may_vary(self, one: Input) -> bool:
        is_held = one.place[0] == TARGET and not self._is_state(one)
        return not is_held and one.path not in self._call.parameters

    def _is_state(self, one: Input) -> bool:
        return one.is_mutated or any(place == one.place for place, _ in self._interface.writes)

    def _is_width(self, path: str, at: int) -> bool:
        tensor = self.layouts.tensors[path]
        is_last = at == tensor.dim() - 1 and tensor.stride(at) == 1
        if is_last and tensor.is_floating_point() and path not in self._masks:
            return True
        # A function would take any count of heads, but its caller has only one.
        longest = max(self.layouts.tensors[self._first].shape, default=0)
        is_leading = at < tensor.dim() - 1 and (at == 0 or tensor.shape[at] == longest)
        return tensor.shape[at] in self._call.widths and not is_leading

    def _options(self, size: int) -> Iterator[tuple[dict[Dimension, int], int, int]]:
        """Dimensions with what each has beyond the size; the size; the step of the new axis."""
        left = {d: n for d, n in self._sizes.items() if d not in self.layouts.free}
        alike = [dimension for dimension, n in left.items() if n == size]
        subsets = (one for n in range(len(alike), 0, -1) for one in combinations(alike, n))
        # A mask may span a growing cache and the new tokens.
        new = {1, *(n for (path, _), n in self._sizes.items() if path == self._first)}
        longer = {d: n - size for d, n in left.items() if d[0] in self._masks and n - size in new}
        for subset in islice(subsets, _MOST_SUBSETS):
            yield dict.fromkeys(subset, 0) | longer, size, 1
            if longer:
                yield dict.fromkeys(subset, 0), size, 1
        for step in _STEPS if alike else ():
            if size % step == 0 and size > step:
                yield dict.fromkeys(alike, 0), size, step

    def _try(self, dimensions: dict[Dimension, int], real: int, step: int) -> bool:
        paths = {path for path, _ in dimensions}
        first = self.layouts.tensors[self._first]
        has_batch = first.dim() > 1 + first.is_floating_point()
        is_batch = has_batch and all(at == 0 for _, at in dimensions)
        is_cache = self._first not in paths and bool(paths & self._state)
        name = "batch" if is_batch else "cache_length" if is_cache else "length"
        while name in self.layouts.values("real"):
            name = f"other_{name}"
        ragged = _RAGGED_BATCH if is_batch else _RAGGED
        # A table of positions may end at the real size.
        usuals = [ragged - (ragged == real), *[real * 3 // 4 | 1] * (real <= ragged)]
        sizes = {dimension: Size(beyond, name) for dimension, beyond in dimensions.items()}
        for usual in [min(3 * step, real - step)] if step > 1 else usuals:
            low, high = sorted((usual, real))
            axes = [*self.layouts.axes, Axis(name, real, usual, low, high, step)]
            tried = Layouts(self.layouts.tensors, axes, self.layouts.free | sizes)
            if usual != real and self._works(tried, tried.values("usual")):
                self.layouts = tried
                return True
        return False

    def _widen(self, at: int) -> None:
        layouts, axis = self.layouts, self.layouts.axes[at]

        def works(size: int) -> bool:
            return self._works(layouts, layouts.values("usual") | {axis.name: size}) is not None

        # A length of 1 is decoding, which is another computation as a rule.
        lows = [axis.step] if axis.step > 1 else [1] if axis.name == "batch" else [2, 5, 17]
        axis = replace(axis, low=next(filter(works, (n for n in lows if n < axis.low)), axis.low))
        paths = {path for (path, _), size in layouts.free.items() if axis.name == size.axis}
        held = sum(layouts.tensors[path].nbytes for path in paths)
        larger = max(_ROOM_TO_GROW * axis.real, 1024) + 3 * axis.step
        is_cheap = held * larger // axis.real < _MOST_GROWN_BYTES
        if axis.name == "cache_length" and is_cheap and works(larger):
            axis = replace(axis, high=larger)
        layouts.axes[at] = axis

    def _resized(self, layouts: Layouts, shape: dict[str, int]) -> dict[str, Tensor]:
        integers = {p for p, t in layouts.tensors.items() if t.dtype in (torch.int64, torch.int32)}
        resized = {path for path, _ in layouts.free} | (integers - self._call.parameters)
        return {path: layouts.placeholder(path, shape) for path in resized}

    def _works(self, layouts: Layouts, shape: dict[str, int]) -> Probe | None:
        """Whether the interface is the same at these sizes. The facts that they add are kept."""
        known = self._interface
        with suppress(Unfit):
            tensors = self._resized(layouts, shape)
            found = probe(self._call, tensors)
            other = interface_of(self._call, found)
            is_alike = _outline(other) == _outline(known)
            if is_alike and counter_ranges(self._call, tensors, known.counters) == self.counters:
                probe(self._call, tensors, self._listing)
                known.facts += [fact for fact in other.facts if fact not in known.facts]
                return found
        return None


def _outline(interface: Interface) -> object:
    kinds = [(tensor.dtype, tensor.dim()) for tensor in interface.output_tensors]
    return set(interface.inputs), interface.outputs, interface.result, interface.writes, kinds
