"""Describes a live call as a `CallSpec`, with a name for each size so that it can be another."""

import hashlib
import keyword
import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves

from flopsmith.protocol import calls
from flopsmith.protocol.calls import Constant, Integer, Normal, Size, Uniform, Value
from flopsmith.worker.capture.codegen import HELPERS
from flopsmith.worker.capture.example_data import unbroadcast
from flopsmith.worker.runtime.compare import masked_places
from flopsmith.worker.task import EXAMPLE_KEYS
from flopsmith.worker.tensors import dtype_name, is_finite, same_bytes, tensors_in

_NO_SIZE = re.compile(r"block|warp|stage|tile|chunk|seed|axis|ignore|^dim$|^bits$|^B[A-Z]$", re.I)
_TAKEN = {"call", "gradients", "rare", "torch", "tl", *EXAMPLE_KEYS, *HELPERS}
_MOST_SETTINGS = 4
"""In one tuple, as Adam has its betas. A longer one holds data."""
_SMALLEST_TIED = 5
"""A smaller scalar equals a size by chance too often."""
_ONE = Integer(1)
MAX_KEPT_VALUES = 2**16
_LARGEST_INDEX = 2**24
_FEW = 8
"""So few values may all be negative by chance."""
_SANE = (1e-6, 1e6)
_EXTREME = 1e20
_MANY_ZEROS = 0.01
_A_SORTED_TABLE = re.compile(
    r"edge|bound|bin|bucket|sort|cdf|cum|thresh|knot|time|grid|code|table|level|quantile|^xp$"
)
"""An example's plain data may ascend too, as `arange` does, and has to be drawn in any order."""

LiveCall = dict[str, Any]
"""As `make_inputs` describes a call: `args`, `kwargs` and options, here with real tensors."""


@dataclass(frozen=True)
class Kept:
    """Indices or a mask, whose values no draw could stand in for."""

    values: list[int | float]
    low: float = -math.inf
    high: float = math.inf
    is_distinct: bool = False
    is_sorted: bool = False


@dataclass(frozen=True)
class Summary:
    """How to draw tensors like a recorded one."""

    fill: calls.Fill | Kept
    rare: tuple[str, ...] = ()
    """The values that no random draw would give, and that `fill` leaves out."""
    tiny: float = 0
    is_all_zeros: bool = False


class CallDescriber:
    """Names the sizes of one call, and describes its arguments in terms of them."""

    def __init__(self, call: LiveCall, before: dict[int, Tensor]) -> None:
        """`before` has a copy of each tensor from before the call, by its id."""
        self.shape: dict[str, int | float] = {}
        """The values that the axes and coefficients had."""
        self.values: dict[str, list[int | float]] = {}
        """For the `Recorded` fills."""
        self.without_zero: list[str] = []
        self._call, self._names, self._derived = call, dict[int, str](), dict[int, Size]()
        self._summaries = {id(t): summarise(before[id(t)], t) for t in tensors_in(call)}
        named = [*call["args"].items(), *call["kwargs"].items(), *call.get("weights", {}).items()]
        self._leaves = [(name, leaf) for name, value in named for leaf in tree_leaves(value)]
        self.inputs = [(name, leaf) for name, leaf in self._leaves if isinstance(leaf, Tensor)]
        fills = ((tensor, self._summaries[id(tensor)].fill) for _, tensor in self.inputs)
        self._indices = [
            (t, f) for t, f in fills if isinstance(f, Kept) and not t.is_floating_point()
        ]
        self._only_data = self._to_draw()
        if "grid" not in call:  # A grid was worked out for these sizes, by unseen code.
            self._name_sizes()

    def spec(self, function: str, is_seeded: bool, wrt: tuple[str, ...]) -> calls.CallSpec:
        call, module = self._call, None
        args, kwargs = self._arguments(call["args"]), self._arguments(call["kwargs"])
        if init := call.get("init"):
            numbered = {f"setting_{at}": value for at, value in enumerate(init["args"])}
            settings = tuple(value for _, value in self._arguments(numbered, "setting").entries)
            module = calls.ModuleSpec(
                calls.Items(settings, is_list=True),
                self._arguments(init["kwargs"], "setting"),
                self._arguments(call["weights"]),
                call.get("training", False),
            )
        axes = tuple(calls.Axis(name, self._least(size)) for size, name in self._names.items())
        grid = self._value("block", call["grid"]) if "grid" in call else None
        spec = calls.CallSpec(function, axes, args, kwargs, module, grid, is_seeded, wrt)
        return replace(
            spec, has_default_device="default_device" in call, objects=call.get("objects", "")
        )

    def _name_sizes(self) -> None:
        sizes, frozen = {size for _, tensor in self.inputs for size in tensor.shape}, {0, 1}
        for tensor, kept in self._indices:
            if kept.is_sorted and kept.high in sizes and kept.high >= _SMALLEST_TIED:
                # Offsets into a packed batch.
                frozen |= {int(kept.high), *tensor.shape, *(size - 1 for size in tensor.shape)}
        scalars = {value: name for name, value in reversed(self._leaves) if is_size(name, value)}
        for name, tensor in self.inputs:
            for axis, size in enumerate(tensor.shape):
                if size not in frozen and size not in self._names:
                    self._names[size] = self._declare(scalars.get(size, f"{name}_{axis}"), size)
        for _, tensor in self.inputs:
            strides = zip(tensor.stride(), self._strides(tensor), strict=True)
            whole = product_of(*map(self._size, tensor.shape))
            self._derived = {tensor.numel(): whole, **dict(strides), **self._derived}

    def _declare(self, wanted: str, value: float) -> str:
        name = axis_name(wanted, self.shape)
        self.shape[name] = value
        return name

    def _arguments(self, given: LiveCall, holder: str = "") -> calls.Entries:
        named = given.items()
        return calls.Entries(
            tuple((k, self._coefficient(k, v) or self._value(holder or k, v)) for k, v in named)
        )

    def _coefficient(self, name: str, value: Any) -> calls.Coefficient | None:
        is_float = type(value) is float and math.isfinite(value)
        return calls.Coefficient(self._declare(name, value)) if is_float else None

    def _value(self, name: str, value: Any) -> Value:
        match value:
            case Tensor():
                return self._tensor(name, value)
            case tuple() | list():
                are_settings = len(value) <= _MOST_SETTINGS
                items = (
                    (are_settings and self._coefficient(f"{name}_{at}", item))
                    or self._value(name, item)
                    for at, item in enumerate(value)
                )
                return calls.Items(tuple(items), isinstance(value, list))
            case dict():
                return calls.Entries(tuple((k, self._value(name, v)) for k, v in value.items()))
            case torch.dtype():
                return calls.DType("torch", dtype_name(value))
            case tl.dtype():
                return calls.DType("triton", value.name)
            case bool():
                return calls.Flag(value)
            case int() if is_size(name, value):
                return self._size(value, otherwise=self._derived.get(value))
        return Integer(value) if isinstance(value, int) else calls.Choice(value)

    def _tensor(self, name: str, tensor: Tensor) -> calls.TensorSpec:
        steps = enumerate(zip(tensor.shape, tensor.stride(), strict=True) if tensor.numel() else ())
        return calls.TensorSpec(
            name,
            dtype_name(tensor.dtype),
            tuple(map(self._size, tensor.shape)),
            None if unbroadcast(tensor).is_contiguous() else self._strides(tensor),
            tuple(axis for axis, (size, stride) in steps if size > 1 and not stride),
            self._fill(name, tensor),
            self._rare(name) if tensor.is_floating_point() else (),
            self._summaries[id(tensor)].tiny,
        )

    def _rare(self, name: str) -> tuple[str, ...]:
        summaries = [(holder, self._summaries[id(tensor)]) for holder, tensor in self.inputs]
        own = [summary for holder, summary in summaries if holder == name]
        rare = {value for summary in own for value in summary.rare}
        # State that starts as zeros meets the zeros among the other tensors' data.
        if any(s.is_all_zeros for s in own) and any("0" in s.rare for _, s in summaries):
            rare.add("0")
        return tuple(sorted(rare))

    def _fill(self, name: str, tensor: Tensor) -> calls.Fill:
        fill = self._summaries[id(tensor)].fill
        if tensor is self._only_data:
            low, high = (fill.low, fill.high) if isinstance(fill, Kept) else (0, tensor.numel() - 1)
            is_sorted = isinstance(fill, Kept) and fill.is_sorted
            return calls.RandomIntegers(int(low), int(max(high, low + 1)), is_sorted)
        if isinstance(fill, Normal | Uniform) and _A_SORTED_TABLE.search(name) and ascends(tensor):
            low, high = (float(f"{float(end):.3g}") for end in tensor.float().aminmax())
            return Uniform(low, high, is_sorted=True)
        if not isinstance(fill, Kept):
            return fill
        key = f"{name} {hashlib.sha256(repr(fill.values).encode()).hexdigest()[:6]}"
        self.values[key] = fill.values
        bounds = tuple(self._names[size] for size in self._bounds(tensor, fill))
        if bounds and not fill.is_sorted and 0 not in fill.values:
            self.without_zero.append(name)
        return calls.Recorded(key, bounds if fill.is_distinct else ())

    def _to_draw(self) -> Tensor | None:
        """The largest integer tensor, if nothing else would be drawn afresh."""
        integers = []
        for _, tensor in self.inputs:
            fill = self._summaries[id(tensor)].fill
            if not (isinstance(fill, Kept | Constant) or fill == calls.Counting(False)):
                return None
            if not (tensor.is_floating_point() or isinstance(fill, Constant)):
                integers.append(tensor)
        return max(integers, key=Tensor.numel, default=None)

    def _bounds(self, indices: Tensor, kept: Kept) -> list[int]:
        """The sizes that they might be indices into."""
        above = [size for size in self._names if size > kept.high]
        return [size for size in above if size not in indices.shape] or above

    def _least(self, size: int) -> int:
        """How far that size may shrink before a recorded index lies outside it."""
        highs = (kept.high for t, kept in self._indices if size in self._bounds(t, kept))
        return int(max(highs, default=-1)) + 1

    def _strides(self, tensor: Tensor) -> tuple[Size, ...]:
        return strides_in_terms_of([*map(self._size, tensor.shape)], tensor.shape, tensor.stride())

    def _size(self, size: int, otherwise: Size | None = None) -> Size:
        name = self._names.get(size)
        return calls.AxisSize(name) if name else otherwise or Integer(size)


def axis_name(wanted: str, taken: Container[str]) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", wanted)
    while name in taken or name in _TAKEN or keyword.iskeyword(name):
        name += "_"
    return name


def strides_in_terms_of(
    sizes: Sequence[Size], shape: Sequence[int], strides: Sequence[int]
) -> tuple[Size, ...]:
    """With the same order and the same gaps. `sizes` stand for the numbers in `shape`."""
    found: list[Size] = [Integer(stride) for stride in strides]
    extent, extent_size = 1, product_of()
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis])):
        stride = strides[axis]
        if not stride or not extent or stride < extent:
            continue
        if stride % extent:
            found[axis] = calls.Padded(extent_size, stride - extent)
        else:
            found[axis] = product_of(extent_size, Integer(stride // extent))
        if shape[axis] > 1:
            extent = stride * shape[axis]
            extent_size = product_of(found[axis], sizes[axis])
    return tuple(found)


def is_size(name: str, value: object) -> bool:
    return type(value) is int and value >= _SMALLEST_TIED and not _NO_SIZE.search(name)


def product_of(*sizes: Size) -> Size:
    nested = (size.factors if isinstance(size, calls.Product) else (size,) for size in sizes)
    factors = tuple(factor for group in nested for factor in group if factor != _ONE)
    return calls.Product(factors) if len(factors) > 1 else next(iter(factors), _ONE)


def summarise(tensor: Tensor, after: Tensor) -> Summary:
    """`tensor` holds the values from before the call. If that changed them, they may be junk."""
    if not tensor.numel():
        return Summary(Constant(0))
    changed = not same_bytes(tensor, after)
    if tensor.is_floating_point():
        values, later = tensor.float().flatten(), after.float() if changed else None
        summary = _with_rare_values(values, later, tensor.dtype)
        # Tiny values have hardly a bit in fp16.
        return replace(summary, tiny=0) if torch.finfo(tensor.dtype).tiny > _SANE[0] else summary
    return Summary(_of_integers(tensor.to(torch.int64).flatten(), tensor.dtype, changed))


def ascends(tensor: Tensor) -> bool:
    """Whether it holds finite floats that rise along its last axis."""
    if not (tensor.is_floating_point() and tensor.dim() and tensor.shape[-1] > 2):
        return False
    steps = tensor.float().diff()
    return is_finite(tensor) and bool((steps >= 0).all() and steps.any())


def _with_rare_values(values: Tensor, after: Tensor | None, dtype: torch.dtype) -> Summary:
    rare = _non_finite_in(values)
    data = values[values.isfinite()] if rare else values  # Indexing takes much memory.
    if (masked := masked_places(data)) is not None:
        data, rare = data[~masked], [*rare, repr(float(data.min()))]
    if not _is_data(data, dtype, changed=after is not None):
        return replace(_of_floats(values, after), is_all_zeros=not values.any())
    rare += ["0"] * bool((data == 0).float().mean() >= _MANY_ZEROS)
    return replace(_of_floats(data, after), rare=tuple(rare))


def _non_finite_in(tensor: Tensor) -> list[str]:
    if is_finite(tensor):
        return []
    values = tensor.float()
    present = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    return [name for name, where in present.items() if bool(where.any())]


def _is_data(finite: Tensor, dtype: torch.dtype, changed: bool) -> bool:
    """False for a mask, with its one finite value, and for what `torch.empty` holds."""
    if not len(finite) or finite.min() == finite.max():
        return False
    largest = float(finite.abs().max())
    return not changed or 1 / _EXTREME < largest < min(_EXTREME, torch.finfo(dtype).max / 4)


def _of_floats(values: Tensor, after: Tensor | None) -> Summary:
    low, high = float(values.min()), float(values.max())
    if low == high and after is not None:
        size = float(after.abs().nan_to_num(0, 0, 0).mean())
        if not abs(low) < _SANE[1]:  # Where a running maximum starts.
            return Summary(Constant(low))
        # State that starts as zeros is not zeros at the second step.
        if size > _SANE[0]:
            return Summary(Uniform(0, _rough(size)))
        return Summary(Uniform(0, 1), tiny=_rough(size))
    is_mask = bool(values.isinf().any()) and not bool(values.isnan().any())
    if is_mask and after is None:
        return Summary(Kept(values[:MAX_KEPT_VALUES].tolist()))
    size = max(-low, high)
    if 0 < size <= _SANE[0] and (size > 1 / _EXTREME or values.all()):  # Junk has zeros too.
        # Beside larger inputs, a kernel could ignore them. So only one check has them this small.
        return replace(_of_floats(values.double() / size, None), tiny=_rough(size))
    if not _SANE[0] < size < _SANE[1]:
        return Summary(Normal(0, 1))
    if low == high:  # A weight of ones would hide a kernel that ignores it.
        return Summary(Uniform(_rough(low / 2), _rough(1.5 * low)))
    if low >= 0 or (high <= 0 and len(values) > _FEW):
        near, far = sorted((low, high), key=abs)
        near = _rough(near) if 0.02 < near / far < 0.6 else 0 if near / far < 0.6 else far / 2
        return Summary(Uniform(_rough(near), _rough(far)))
    mean, std = float(values.mean()), float(values.std())
    return Summary(Normal(_rough(mean) if abs(mean) > std else 0, _rough(std)))


def _of_integers(values: Tensor, dtype: torch.dtype, changed: bool) -> calls.Fill | Kept:
    low, high = int(values.min()), int(values.max())
    is_huge = max(-low, high) > _LARGEST_INDEX
    is_narrow = dtype.itemsize == 1 and dtype != torch.bool
    if changed and (is_huge or is_narrow or low == high):
        return Constant(low if low == high else 0)
    if is_huge or is_narrow:  # Quantised or packed data, and no indices.
        return calls.RandomIntegers(low, max(high, low + 1))
    counting = torch.arange(len(values), device=values.device)
    if len(values) > _FEW and torch.equal(values.sort().values, counting):
        return calls.Counting(is_shuffled=not torch.equal(values, counting))
    is_distinct = len(values.unique()) == len(values)
    is_sorted = low < high and bool((values.diff() >= 0).all())
    return Kept(values[:MAX_KEPT_VALUES].tolist(), low, high, is_distinct, is_sorted)


def _rough(number: float) -> float:
    return float(f"{number:.1g}")
