"""Describes a live call as a `CallSpec`, with a name for each size so that it can be another."""

import hashlib
import keyword
import math
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves

from flopsmith.protocol import calls
from flopsmith.protocol.calls import Constant, Integer, Size, Value
from flopsmith.worker.capture.codegen import HELPERS
from flopsmith.worker.capture.example_data import unbroadcast
from flopsmith.worker.capture.summaries import Kept, summarise
from flopsmith.worker.task import EXAMPLE_KEYS
from flopsmith.worker.tensors import dtype_name, tensors_in

_NO_SIZE = re.compile(r"block|warp|stage|tile|chunk|seed|axis|ignore|^dim$|^bits$|^B[A-Z]$", re.I)
_TAKEN = {"call", "gradients", "rare", "torch", "tl", *EXAMPLE_KEYS, *HELPERS}
_MOST_SETTINGS = 4
"""In one tuple, as Adam has its betas. A longer one holds data."""
_SMALLEST_TIED = 5
"""A smaller scalar equals a size by chance too often."""
_ONE = Integer(1)

LiveCall = dict[str, Any]
"""As `make_inputs` describes a call: `args`, `kwargs` and options, here with real tensors."""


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
        summary = self._summaries[id(tensor)]
        steps = enumerate(zip(tensor.shape, tensor.stride(), strict=True) if tensor.numel() else ())
        return calls.TensorSpec(
            name,
            dtype_name(tensor.dtype),
            tuple(map(self._size, tensor.shape)),
            None if unbroadcast(tensor).is_contiguous() else self._strides(tensor),
            tuple(axis for axis, (size, stride) in steps if size > 1 and not stride),
            self._fill(name, tensor),
            self._rare(name) if tensor.is_floating_point() else (),
            summary.tiny,
            summary.ascends_between,
            summary.is_distribution,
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
