"""Spells a recorded call as Python, with a name for each size so that it can be another."""

import hashlib
import json
import keyword
import math
import re
from collections.abc import Iterator
from typing import Any

from flopsmith.worker.formats.helpers import HELPERS
from flopsmith.worker.task import EXAMPLE_KEYS, Shape
from flopsmith.worker.wire import Message

_NO_SIZE = re.compile(r"block|warp|stage|tile|chunk|seed|axis|ignore|^dim$|^bits$|^B[A-Z]$", re.I)
_TAKEN = {
    "call",
    "gradients",
    "rare",
    *EXAMPLE_KEYS,
    "torch",
    "tl",
    *(each[:-1] for each in HELPERS),
}
_MOST_SETTINGS = 4
"""In one tuple, as Adam has its betas. A longer one holds data."""
_SMALLEST_TIED = 5
"""A smaller scalar equals a size by chance too often."""


class SpelledCall:
    """`shape` holds the values that the names had in the recorded call."""

    def __init__(self, call: Message) -> None:
        self.recorded = call
        self.function: str = call["function"]
        self.wrt: list[str] = call["wrt"]
        self.learnable: list[str] = call["learnable"]
        self.shape: Shape = {}
        self.values: dict[str, list[Any]] = {}
        """For `recorded`."""
        self.fixed: set[str] = set()
        """The tensors whose values have structure."""
        self.without_zero: set[str] = set()
        """The index tensors in which the example leaves the first place out."""
        self.floors: dict[str, int] = {}
        """No size may shrink to where a recorded index would lie outside it."""
        self._call, self._names = call, dict[int, str]()
        self._tensors = list(self._leaves("tensor"))
        self._derived: dict[int, str] = {}
        self._name_sizes()
        self.elements = sum(math.prod(layout["shape"]) for _, layout in self._tensors)
        self.is_empty = call["is_idle"] or any(0 in e["shape"] for _, e in self._tensors[:1])
        """By its grids or its first tensor: a later one may be empty only to stand for None."""
        self.floats = [name for name, layout in self._tensors if "float" in layout["dtype"]]
        self.rare = self._rare_values()
        """The tensors that had values such as NaN among their data, with each value."""
        self.square = next((name for name, each in self._tensors if self._is_square(each)), None)
        """A tensor with two axes that share a name, perhaps only by chance."""
        self._with_indices = False
        self.layout = self._spelled(with_fills=False)
        """Equal for calls that differ only in `shape` and in the values of their tensors."""
        self._with_indices = True
        self.form = self._spelled(with_fills=False)
        """Equal for calls that differ only in `shape`."""

    @property
    def text(self) -> str:
        return self._spelled(with_fills=True)

    @property
    def rare_kinds(self) -> list[str]:
        """What `rare` may be in a shape."""
        has_tiny = any(self._summary(layout).get("tiny") for _, layout in self._tensors)
        return sorted({value for _, value in self.rare}) + ["tiny"] * has_tiny

    def axis_name(self, size: int) -> str | None:
        return self._names.get(size)

    def _leaves(self, kind: str) -> Iterator[tuple[str, Any]]:
        def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
            match value:
                case {"tensor": layout} if kind == "tensor":
                    yield name, layout
                case {"tuple": items} | {"list": items}:
                    for each in items:
                        yield from walk(name, each)
                case {"dict": items}:
                    for each in items.values():
                        yield from walk(name, each)
                case int() if kind == "int" and type(value) is int:
                    yield name, value

        for group in ("args", "kwargs", "weights"):
            for name, value in self._call["values"].get(group, {"dict": {}})["dict"].items():
                yield from walk(name, value)

    def _name_sizes(self) -> None:
        if "grid" in self._call["values"]:  # It was worked out for these sizes, by unseen code.
            return
        sizes = {size for _, layout in self._tensors for size in layout["shape"]}
        indices = [(layout, self._summary(layout)) for _, layout in self._tensors]
        indices = [(layout, summary) for layout, summary in indices if "sorted" in summary]
        frozen = {0, 1}
        for layout, summary in indices:
            ends_at_a_size = summary["high"] in sizes and summary["high"] >= _SMALLEST_TIED
            if summary["sorted"] and ends_at_a_size:  # Offsets into a packed batch.
                frozen |= {summary["high"], *layout["shape"], *(n - 1 for n in layout["shape"])}
        scalars = {v: name for name, v in reversed([*self._leaves("int")]) if _is_size(name, v)}
        for name, layout in self._tensors:
            for axis, size in enumerate(layout["shape"]):
                if size not in frozen and size not in self._names:
                    self._names[size] = self._declare(scalars.get(size, f"{name}_{axis}"), size)
        for layout, summary in indices:
            for size in self._bounds(layout):
                name = self._names[size]
                self.floors[name] = max(self.floors.get(name, 0), summary["high"] + 1)
        for _, layout in self._tensors:
            strides = zip(layout["strides"], self._strides(layout), strict=True)
            whole = " * ".join(self._size(each) for each in layout["shape"] if each != 1)
            self._derived = {math.prod(layout["shape"]): whole, **dict(strides), **self._derived}

    def _rare_values(self) -> set[tuple[str, str]]:
        summaries = [(name, self._summary(layout)) for name, layout in self._tensors]
        rare = {(name, value) for name, each in summaries for value in each.get("rare", [])}
        if any(value == "0" for _, value in rare):  # State that starts as zeros meets them.
            rare |= {(name, "0") for name, each in summaries if each.get("all_zeros")}
        return rare

    def _is_square(self, layout: Message) -> bool:
        named = [size for size in layout["shape"] if size in self._names]
        return len(set(named)) < len(named)

    def _declare(self, wanted: str, value: float) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", wanted)
        while name in self.shape or name in _TAKEN or keyword.iskeyword(name):
            name += "_"
        self.shape[name] = value
        return name

    def _spelled(self, with_fills: bool) -> str:
        self.shape = {name: self.shape[name] for name in self._names.values()}
        lines = [f'"function": {json.dumps(self.function)},']
        lines += ['"seed": 0,'] * self._call["is_random"]
        for group, value in self._call["values"].items():
            if group in ("grid", "training"):
                lines.append(f'"{group}": {self._value("block", value, with_fills)},')
            elif group == "init":
                lines.append(f'"init": {self._init(value["dict"], with_fills)},')
            elif value["dict"]:
                lines.append(f'"{group}": {{')
                for name, each in value["dict"].items():
                    text = self._named_float(name, each) or self._value(name, each, with_fills)
                    lines.append(f"    {json.dumps(name)}: {text},")
                lines.append("},")
        return "\n".join(lines)

    def _init(self, init: Message, with_fills: bool) -> str:
        def setting(name: str, value: Any) -> str:
            return self._named_float(name, value) or self._value("setting", value, with_fills)

        args = [setting(f"setting_{at}", each) for at, each in enumerate(init["args"]["list"])]
        kwargs = [f"{json.dumps(k)}: {setting(k, v)}" for k, v in init["kwargs"]["dict"].items()]
        return f'{{"args": [{", ".join(args)}], "kwargs": {{{", ".join(kwargs)}}}}}'

    def _named_float(self, name: str, value: Any) -> str | None:
        is_float = type(value) is float and math.isfinite(value)
        return self._declare(name, value) if is_float else None

    def _value(self, name: str, value: Any, with_fills: bool) -> str:
        match value:
            case {"tensor": layout}:
                return self._tensor(name, layout, with_fills)
            case {"tuple": items}:
                return _tuple(self._items(name, items, with_fills))
            case {"list": items}:
                return f"[{', '.join(self._items(name, items, with_fills))}]"
            case {"dict": items}:
                pairs = (
                    f"{json.dumps(key)}: {self._value(name or key, each, with_fills)}"
                    for key, each in items.items()
                )
                return f"{{{', '.join(pairs)}}}"
            case {"dtype": dtype}:
                return f"torch.{dtype}"
            case {"triton_dtype": dtype}:
                return f"tl.dtype({dtype!r})"
            case int() if _is_size(name, value):
                return self._names.get(value) or self._derived.get(value) or str(value)
        return _number(value) if isinstance(value, float) else repr(value)

    def _items(self, name: str, items: list[Any], with_fills: bool) -> list[str]:
        are_settings = len(items) <= _MOST_SETTINGS
        return [
            (are_settings and self._named_float(f"{name}_{at}", each))
            or self._value(name, each, with_fills)
            for at, each in enumerate(items)
        ]

    def _tensor(self, name: str, layout: Message, with_fills: bool) -> str:
        sizes = [self._size(each) for each in layout["shape"]]
        pairs = zip(sizes, layout["strides"], strict=True)
        drawn = _tuple([size if stride else "1" for size, stride in pairs])
        fill = self._fill(name, layout, drawn)
        text = fill if with_fills or (self._with_indices and _holds_indices(fill)) else drawn
        rare = sorted(value for holder, value in self.rare if holder == name)
        if with_fills and rare and "float" in layout["dtype"]:
            text = f"strewn({text}, rare, {json.dumps(rare)})"
        if factor := self._summary(layout).get("tiny"):  # It makes the call one of another kind.
            text += f'.mul({factor:g} if rare == "tiny" else 1)' if with_fills else ""
            text += ".tiny" * (self._with_indices and not with_fills)
        text += f".to(torch.{layout['dtype']})"
        if 0 in layout["shape"]:
            return text
        if not _is_contiguous(layout):
            text = f"strided({text}, {_tuple(self._strides(layout))})"
        return text if drawn == _tuple(sizes) else f"{text}.expand({_tuple(sizes)})"

    def _fill(self, name: str, layout: Message, shape: str) -> str:
        summary = self._summary(layout)
        if self._is_the_only_data(layout):
            low = summary["low"]
            summary = {"fill": "integers", "low": low, "high": max(summary["high"], low + 1)}
        match summary:
            case {"fill": "normal", "mean": mean, "std": std}:
                return _affine(f"torch.randn({shape})", std, mean)
            case {"fill": "uniform", "low": low, "high": high}:
                return _affine(f"torch.rand({shape})", high - low, low)
            case {"fill": "integers", "low": low, "high": high}:
                return f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape})"
        self.fixed.add(name)
        if order := {"counting": "arange", "permutation": "randperm"}.get(summary["fill"]):
            count = _product(*map(self._size, layout["shape"]))
            return f"torch.{order}({count}).view({shape})"
        if summary["fill"] == "constant":
            return f"torch.full({shape}, {_number(summary['value'])})"
        key = f"{name} {hashlib.sha256(repr(summary['values']).encode()).hexdigest()[:6]}"
        self.values[key] = summary["values"]
        if self._bounds(layout) and not summary["sorted"] and 0 not in summary["values"]:
            self.without_zero.add(name)
        bounds = [self._names[size] for size in self._bounds(layout) if summary.get("distinct")]
        limit = f"min({', '.join(bounds)})" if len(bounds) > 1 else "".join(bounds)
        return f"recorded({json.dumps(key)}, {shape}{limit and f', distinct_below={limit}'})"

    def _bounds(self, indices: Message) -> list[int]:
        """The sizes that they might be indices into."""
        high = self._summary(indices).get("high", math.inf)
        above = [size for size in self._names if size > high]
        return [size for size in above if size not in indices["shape"]] or above

    def _is_the_only_data(self, layout: Message) -> bool:
        """If nothing else is drawn afresh, the largest integer tensor must be."""
        fills = {self._summary(each)["fill"] for _, each in self._tensors}
        kept = [each for _, each in self._tensors if "high" in self._summary(each)]
        largest = max(kept, key=lambda each: math.prod(each["shape"]), default=None)
        return fills <= {"recorded", "counting", "constant"} and layout is largest

    def _strides(self, layout: Message) -> list[str]:
        """In terms of the sizes, with the same order and the same gaps."""
        shape, strides = layout["shape"], layout["strides"]
        spelled, extent, extent_text = [str(each) for each in strides], 1, "1"
        for axis in sorted(range(len(shape)), key=lambda each: (strides[each], shape[each])):
            stride = strides[axis]
            if not stride or not extent or stride < extent:
                continue
            if stride % extent:
                text = f"({extent_text} + {stride - extent})"
            else:
                text = _product(extent_text, str(stride // extent))
            spelled[axis] = text
            if shape[axis] > 1:
                extent, extent_text = stride * shape[axis], _product(text, self._size(shape[axis]))
        return spelled

    def _size(self, size: int) -> str:
        return self._names.get(size, str(size))

    def _summary(self, layout: Message) -> Message:
        summary: Message = self._call["summaries"][layout["offset"]]
        return summary


def _is_size(name: str, value: object) -> bool:
    return type(value) is int and value >= _SMALLEST_TIED and not _NO_SIZE.search(name)


def _holds_indices(fill: str) -> bool:
    return fill.startswith(("recorded", "torch.arange", "torch.randperm"))


def _is_contiguous(layout: Message) -> bool:
    """Leaving out the axes that are broadcast or of one element."""
    extent = 1
    for size, stride in zip(reversed(layout["shape"]), reversed(layout["strides"]), strict=True):
        if stride and size > 1:
            if stride != extent:
                return False
            extent *= size
    return True


def _affine(drawn: str, scale: float, shift: float) -> str:
    scaled = drawn if scale == 1 else f"{drawn}.mul({scale:g})"
    return f"{scaled}.add({shift:g})" if shift else scaled


def _product(*factors: str) -> str:
    return " * ".join(each for each in factors if each != "1") or "1"


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
