"""A call whose every part can be changed, and the Python that makes it.

Its tensors come from running that Python, so a failing call is shown exactly as it was made.
"""

import keyword
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl

from flopsmith.worker.capture.codegen import literal
from flopsmith.worker.runtime.call_objects import is_part_of_an_object
from flopsmith.worker.runtime.calls import flatten
from flopsmith.worker.tensors import Arguments, span

Path = tuple[Any, ...]
"""Into a call: a group such as "args", a name, and then the way into a list or dict."""
GROUPS = ("args", "kwargs", "weights", "init")


@dataclass(frozen=True)
class Size:
    """Of an axis, or an integer argument that goes with one. Equal labels have equal sizes."""

    label: str
    plus: int = 0


@dataclass(frozen=True)
class Indices:
    """Integers like these recorded ones. At other sizes they stay valid, and distinct or sorted."""

    values: tuple[int, ...]
    bound: str | None
    """The label of the size that they seem to be indices, lengths or offsets into."""
    bound_was: int

    @property
    def are_offsets(self) -> bool:
        ends = self.values[0], self.values[-1]
        return self.are_sorted and ends == (0, self.bound_was)

    @property
    def are_sorted(self) -> bool:
        return len(set(self.values)) > 1 and list(self.values) == sorted(self.values)

    @property
    def are_distinct(self) -> bool:
        return len(set(self.values)) == len(self.values) and max(self.values) < self.bound_was

    def top(self, sizes: Mapping[str, int]) -> int:
        """The largest value that seems valid."""
        high = max(self.values)
        if self.bound is None:
            return high
        last = max(sizes[self.bound] - (high < self.bound_was), 0)
        return last if 2 * high >= self.bound_was else min(high, last)

    def code(self, shape: tuple[int, ...], sizes: Mapping[str, int]) -> str:
        count, top, low = math.prod(shape), self.top(sizes), max(min(self.values), 0)
        bound = sizes[self.bound] if self.bound else self.bound_was
        if len(set(self.values)) == 1 and (count == len(self.values) or not self.are_distinct):
            return (
                f"torch.full({shape}, {min(self.values[0], top) if low < self.bound_was else top})"
            )
        if (count, bound) == (len(self.values), self.bound_was):
            return f"torch.tensor({list(self.values)}).view({shape})"
        if self.are_offsets:
            return f"(torch.linspace(0, 1, {count}) ** 1.3 * {top}).round().view({shape})"
        if self.values == tuple(range(len(self.values))):
            return f"torch.arange({count}).view({shape})"
        drawn = f"torch.randint({min(low, top, 1)}, {top + 1}, ({count},))"
        if self.are_distinct:
            drawn = f"torch.randperm({bound if self.bound else max(count, top + 1)})[:{count}]"
        return f"{drawn}{'.sort().values' * self.are_sorted}.view({shape})"


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] = ()
    """The axes, from the outermost in memory to the innermost. Empty for their own order."""
    gaps: tuple[tuple[int, int], ...] = ()
    """An axis, and how many unused places follow its last."""
    step: int = 1
    broadcast: tuple[int, ...] = ()

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        strides, stride = [0] * len(shape), self.step
        for axis in reversed(self.order or range(len(shape))):
            strides[axis] = stride
            stride *= max(shape[axis], 1) + dict(self.gaps).get(axis, 0)
        return tuple(strides)


@dataclass(frozen=True)
class Input:
    axes: tuple[Size, ...]
    dtype: str
    fill: str | Indices
    """An expression, in which `{shape}` is the shape."""
    edits: tuple[str, ...] = ()
    """Statements that change `{x}`, once all tensors are drawn and before any has its dtype."""
    layout: Layout = Layout()

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    def edited(self, *statements: str) -> "Input":
        return replace(self, edits=(*self.edits, *statements))


@dataclass(frozen=True)
class VariedCall:
    described: dict[str, Any]
    """As `make_inputs` describes a call, with an `Input` for each tensor."""
    sizes: dict[str, int]

    @property
    def function(self) -> str:
        return str(self.described["function"])

    @property
    def leaves(self) -> dict[Path, Any]:
        groups = {group: self.described[group] for group in GROUPS if group in self.described}
        return dict(leaves_of(groups))

    @property
    def inputs(self) -> dict[Path, Input]:
        """In the order of `tensors_in`, for the arguments that `made` gives."""
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Input)}

    @property
    def elements(self) -> int:
        return sum(math.prod(self.shape_of(tensor)) for tensor in self.inputs.values())

    def size_of(self, size: Size) -> int:
        return self.sizes[size.label] + size.plus

    def shape_of(self, tensor: Input) -> tuple[int, ...]:
        return tuple(map(self.size_of, tensor.axes))

    def with_leaves(self, changes: Mapping[Path, Any]) -> "VariedCall":
        described = self.described
        for path, leaf in changes.items():
            described = _with_leaf(described, path, leaf)
        return replace(self, described=described)

    def with_sizes(self, sizes: Mapping[str, int]) -> "VariedCall":
        """An axis grows too if distinct indices would not fit into it."""
        call = replace(self, sizes={**self.sizes, **sizes})
        for tensor in self.inputs.values():
            if isinstance(fill := tensor.fill, Indices) and fill.bound and fill.are_distinct:
                count = math.prod(call.shape_of(tensor))
                if call.sizes[fill.bound] < count and fill.bound not in sizes:
                    call.sizes[fill.bound] = count + 3
        return call

    def variable(self, path: Path) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", "_".join(map(str, path[1:])), flags=re.ASCII)
        is_taken = keyword.iskeyword(name) or name in ("torch", "tl", "float", "model", "result")
        return f"{name}_" if is_taken or path[0] == "weights" else name

    def made(self, seed: int) -> Arguments:
        """On the CPU."""
        variables: dict[str, Any] = {"torch": torch}
        exec("\n".join(self._tensor_lines(seed, "")), variables)
        values = {
            path: variables[self.variable(path)] if isinstance(leaf, Input) else self.size_of(leaf)
            for path, leaf in self.leaves.items()
            if isinstance(leaf, Input | Size)
        }
        described = dict(self.with_leaves(values).described)
        shared = described.pop("same_tensor", {})
        arguments = flatten(described)
        arguments[-1]["same_tensor"] = shared
        return arguments

    def script(self, seed: int, module: str | None) -> str:
        """A program that makes this call on a GPU."""
        described, head = self.described, self.function.partition(".")[0]
        lines = ["import torch", f"from {module or 'original'} import {head}"]
        lines += ["import triton.language as tl"] * ("tl.dtype" in self._arguments(described, ()))
        lines += self._tensor_lines(seed, '"cuda", ')
        lines += [f"{name} = {same}" for name, same in described.get("same_tensor", {}).items()]
        target, leaves = self.function, []
        for path, tensor in self.inputs.items():
            if path[1] in described.get("wrt", ()) and tensor.is_float:
                lines.append(f"{self.variable(path)}.requires_grad_()")
                leaves.append(self.variable(path))
        given = self._arguments(described, ())
        if "init" in described:
            settings = self._arguments(described["init"], ("init",))
            mode = "train" if described.get("training") else "eval"
            lines.append(f"model = {target}({settings}).cuda().{mode}()")
            weights = self._code(described.get("weights", {}), ("weights",))
            args, kwargs = (self._code(described[g], (g,)) for g in ("args", "kwargs"))
            given = f"model, {weights}, tuple({args}.values()), {kwargs}"
            target = "torch.func.functional_call"
        elif "grid" in described:
            target += f"[{described['grid']}]"
        for path, leaf in self.leaves.items():
            if is_part_of_an_object(path[-1]) and path[0] != "weights":
                lines.append(f"# with {path[-1]} = {self._code(leaf, path)}")
        lines.append(f"result = {target}({given})")
        if leaves:
            lines += [
                "outputs = result if isinstance(result, (tuple, list)) else [result]",
                'outputs = [y for y in outputs if getattr(y, "requires_grad", False)]',
                "torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])",
            ]
        return "\n".join(lines)

    def _tensor_lines(self, seed: int, device: str) -> list[str]:
        draws, edits, casts = [f"torch.manual_seed({seed})"], list[str](), list[str]()
        for path, tensor in self.inputs.items():
            name, shape, layout = self.variable(path), self.shape_of(tensor), tensor.layout
            drawn = tuple(1 if axis in layout.broadcast else n for axis, n in enumerate(shape))
            fill = tensor.fill
            code = (
                fill.format(shape=drawn) if isinstance(fill, str) else fill.code(drawn, self.sizes)
            )
            target = f".to({device}torch.{tensor.dtype})"
            if any(other.edits for other in self.inputs.values()):
                draws.append(f"{name} = {code}")
                casts.append(f"{name} = {name}{target}")
            else:
                draws.append(f"{name} = {code}{target}")
            edits += [edit.format(x=name) for edit in tensor.edits]
            if (strides := layout.strides(drawn)) != Layout().strides(drawn):
                filler = 'float("nan")' if tensor.is_float else 1
                whole = f"{name}.new_full(({span(drawn, strides)},), {filler})"
                casts.append(f"{name} = {whole}.as_strided({drawn}, {strides}).copy_({name})")
            if layout.broadcast:
                casts.append(f"{name} = {name}.expand({shape})")
        return [*draws, *edits, *casts]

    def _arguments(self, groups: dict[str, Any], within: Path) -> str:
        args = groups.get("args", {})
        positional = args.items() if isinstance(args, dict) else enumerate(args)
        codes = [self._code(value, (*within, "args", key)) for key, value in positional]
        for key, value in groups.get("kwargs", {}).items():
            code = f"{key}={self._code(value, (*within, 'kwargs', key))}"
            codes += [] if is_part_of_an_object(key) else [code]
        return ", ".join(codes)

    def _code(self, value: Any, path: Path) -> str:
        match value:
            case Input():
                return self.variable(path)
            case Size():
                return str(self.size_of(value))
            case dict():
                entries = (f"{k!r}: {self._code(item, (*path, k))}" for k, item in value.items())
                return f"{{{', '.join(entries)}}}"
            case list() | tuple():
                items = ", ".join(self._code(item, (*path, at)) for at, item in enumerate(value))
                return f"[{items}]" if isinstance(value, list) else f"({items}{',' * bool(value)})"
            case tl.dtype():
                return f"tl.dtype({value.name!r})"
        return literal(value)


def leaves_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list | tuple):
        keys = range(len(value)) if not isinstance(value, dict) else list(value)
        # A group keeps its order, and `tensors_in` sorts the keys of any other dict.
        for key in sorted(keys) if len(path) > 1 or path == ("init",) else keys:
            yield from leaves_of(value[key], (*path, key))
    else:
        yield path, value


def _with_leaf(whole: Any, path: Path, leaf: Any) -> Any:
    if not path:
        return leaf
    key, rest = path[0], path[1:]
    if isinstance(whole, dict):
        return {**whole, key: _with_leaf(whole.get(key, {}), rest, leaf)}
    items = [_with_leaf(item, rest, leaf) if at == key else item for at, item in enumerate(whole)]
    return items if isinstance(whole, list) else tuple(items)
