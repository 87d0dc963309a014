"""A call as a value: what is called, and with what."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, Literal, TypeVar, cast

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Axis:
    """A size that may change. Tensors' axes share one if the original needs them equal."""

    name: str
    least: int = 0
    """Below this, a recorded index might lie outside it."""


@dataclass(frozen=True)
class Integer:
    value: int


@dataclass(frozen=True)
class AxisSize:
    axis: str


@dataclass(frozen=True)
class Product:
    factors: tuple[Size, ...]


@dataclass(frozen=True)
class Padded:
    size: Size
    padding: int


Size = Integer | AxisSize | Product | Padded
"""An integer in terms of the axes: a tensor's size or stride, or an argument."""


@dataclass(frozen=True)
class Normal:
    mean: float
    std: float


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    is_sorted: bool = False
    """Along the last axis, as the edges of bins are."""


@dataclass(frozen=True)
class RandomIntegers:
    least: int
    most: int
    is_sorted: bool = False
    """Then they run from `least` to `most`, as offsets do."""


@dataclass(frozen=True)
class Constant:
    value: int | float


@dataclass(frozen=True)
class Counting:
    """Each integer from 0 up, once."""

    is_shuffled: bool


@dataclass(frozen=True)
class Recorded:
    """The example's indices or mask, which `values.json` has under `key`."""

    key: str
    distinct_below: tuple[str, ...]
    """If they are distinct indices, the axes that they may go into."""


Fill = Normal | Uniform | RandomIntegers | Constant | Counting | Recorded


@dataclass(frozen=True)
class TensorSpec:
    name: str
    """Of the argument or weight that it is, or is a part of."""
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None
    """None if it is contiguous, but for the `broadcast` axes."""
    broadcast: tuple[int, ...]
    fill: Fill
    rare: tuple[str, ...] = ()
    """The floats in its data that `fill` never gives, such as "nan"."""
    tiny: float = 0
    """If its values were far below 1, their size. `fill` has them near 1."""
    ascends_between: tuple[float, ...] = ()
    """If its values rose along the last axis, the least and the largest."""
    is_distribution: bool = False
    """It had no negative value, and each row summed to 1."""


@dataclass(frozen=True)
class Coefficient:
    """A float that may change, and whose value a workload has under this name."""

    name: str


@dataclass(frozen=True)
class Flag:
    is_set: bool


@dataclass(frozen=True)
class Choice:
    """Any other plain value, which stays as it was."""

    choice: str | float | None


@dataclass(frozen=True)
class DType:
    library: Literal["torch", "triton"]
    dtype: str


@dataclass(frozen=True)
class Items:
    items: tuple[Value, ...]
    is_list: bool


@dataclass(frozen=True)
class Entries:
    """A dict, in its order."""

    entries: tuple[tuple[str, Value], ...] = ()


Value = TensorSpec | Size | Coefficient | Flag | Choice | DType | Items | Entries


@dataclass(frozen=True)
class ModuleSpec:
    """How to build the `nn.Module` that is called."""

    args: Items
    kwargs: Entries
    weights: Entries
    is_training: bool


@dataclass(frozen=True)
class CallSpec:
    function: str
    axes: tuple[Axis, ...]
    args: Entries
    kwargs: Entries
    module: ModuleSpec | None
    grid: Value | None
    """If `function` is a kernel."""
    is_seeded: bool
    """It draws random numbers, so PyTorch is seeded before each call."""
    wrt: tuple[str, ...]
    """The arguments and weights whose gradients are checked."""
    has_default_device: bool = False
    """The GPU is PyTorch's default device during the call."""
    objects: str = ""
    """JSON, from which its configs, caches and other objects are rebuilt."""

    @property
    def inputs(self) -> list[TensorSpec]:
        """The tensors among its arguments and weights."""
        return list(
            parts(TensorSpec, (self.args, self.kwargs, self.module and self.module.weights))
        )

    @property
    def floors(self) -> dict[str, int]:
        return {axis.name: axis.least for axis in self.axes}

    @property
    def rare_kinds(self) -> list[str]:
        """What `rare` may be in a shape."""
        tensors = list(parts(TensorSpec, self))
        has_tiny = any(tensor.tiny for tensor in tensors)
        return sorted({value for tensor in tensors for value in tensor.rare}) + ["tiny"] * has_tiny

    @property
    def fixed(self) -> set[str]:
        """The names of the tensors whose values have structure, and must not be altered."""
        return {
            tensor.name
            for tensor in parts(TensorSpec, self)
            if isinstance(fill := tensor.fill, Constant | Counting | Recorded)
            or (isinstance(fill, Uniform) and fill.is_sorted)
        }

    def with_tensors(self, change: Callable[[TensorSpec], TensorSpec]) -> CallSpec:
        return mapped(self, TensorSpec, change)


Site = tuple[int, int | None]
"""A call's number in the example, and its line."""


@dataclass(frozen=True)
class Workload:
    """A call with its axes and coefficients bound."""

    spec: CallSpec
    shape: dict[str, int | float]
    sites: list[Site]
    """Where the example made it: once for each call, whatever its values."""


def parts(kind: type[_Part], whole: object) -> Iterator[_Part]:
    """All of one kind that a spec or a piece of one holds, in order."""
    if isinstance(whole, kind):
        yield whole
    elif isinstance(whole, tuple) or is_dataclass(whole):
        for part in whole if isinstance(whole, tuple) else vars(whole).values():
            yield from parts(kind, part)


def mapped(whole: _Part, kinds: Any, change: Callable[[Any], Any]) -> _Part:
    """A spec or a piece of one, with each outermost part of those kinds changed, in order."""
    if isinstance(whole, kinds):
        return cast(_Part, change(whole))
    if is_dataclass(whole) and not isinstance(whole, type):
        return replace(whole, **{key: mapped(v, kinds, change) for key, v in vars(whole).items()})
    if isinstance(whole, tuple):
        return cast(_Part, tuple(mapped(part, kinds, change) for part in whole))
    return whole
