"""What a kernel does with each of its parameters and constants, whatever they are called.

One pass over the body, and over the jit functions that it calls, marks every value with
what it was made from.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flopsmith.pysource.parsing import name_of, parse_python

Shape = tuple[str, ...]
"""The dimensions of a block, by name or as digits."""

_DEEPEST_CALL = 6


@dataclass
class KernelUsage:
    """The names that a kernel reads, by what it does with them."""

    names: set[str] = field(default_factory=set)
    extents: set[str] = field(default_factory=set)
    """They size a block."""
    loop_steps: set[str] = field(default_factory=set)
    loop_divisors: set[str] = field(default_factory=set)
    """A loop runs to some length divided by them."""
    program_divisors: set[str] = field(default_factory=set)
    clamps: set[str] = field(default_factory=set)
    """They go into a `min`."""
    stages: set[str] = field(default_factory=set)
    """They are the `num_stages` of a `tl.range`."""
    strides: set[tuple[str, int]] = field(default_factory=set)
    """They multiply the program id of that axis."""
    spans: set[tuple[str, str]] = field(default_factory=set)
    """The first cuts the second, a length, into blocks."""
    counted_axes: set[int] = field(default_factory=set)
    """The kernel asks how many programs these axes have."""
    accumulators: list[Shape] = field(default_factory=list)
    loads: list[tuple[Shape, bool]] = field(default_factory=list)
    """Each with whether it is in a loop."""
    has_loop: bool = False

    def loops_follow(self, name: str) -> bool:
        """Whether a loop makes up for a change of this name with more or fewer iterations."""
        splits_programs = name in self.program_divisors and name not in self.extents
        return name in self.loop_steps or (name in self.loop_divisors and not splits_programs)

    def orders_tiles(self, name: str) -> bool:
        return name in self.program_divisors & self.clamps and name not in self.extents

    def axes(self, name: str) -> set[int]:
        return {axis for stride, axis in self.strides if stride == name}


class _Mark(NamedTuple):
    """One thing that a value was made from."""

    kind: Literal["name", "number", "program", "lanes", "divided_by"]
    name: str = ""
    axis: int = 0


_Marks = frozenset[_Mark]
_NONE: _Marks = frozenset()


def read_usage(source: str, kernel: str) -> KernelUsage:
    nodes = ast.walk(parse_python(source.encode()))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    usage = KernelUsage()
    _Reader(usage, functions, {}, (kernel,), in_loop=False).read(functions[kernel].body)
    return usage


def _named(marks: _Marks, kind: str = "name") -> set[str]:
    return {mark.name for mark in marks if mark.kind == kind}


def _axes(marks: _Marks) -> set[int]:
    return {mark.axis for mark in marks if mark.kind == "program"}


def _shape(marks: _Marks) -> Shape:
    return tuple(sorted(mark.name for mark in marks if mark.kind == "lanes"))


def _axis(call: ast.Call) -> int:
    match [*call.args, *(keyword.value for keyword in call.keywords)]:
        case [ast.Constant(value=int(axis))]:
            return axis
    return 0


@dataclass
class _Reader:
    """Walks one function's body, and notes in `usage` what it finds."""

    usage: KernelUsage
    functions: dict[str, ast.FunctionDef]
    variables: dict[str, _Marks]
    callers: tuple[str, ...]
    in_loop: bool
    returned: _Marks = _NONE

    def read(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._assign(target, value)
                case ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant()):
                    self.variables.pop(name, None)  # A constant of the body goes by its name.
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, value)
                case ast.AugAssign(target=target, op=operator, value=value):
                    self._assign(target, ast.BinOp(target, operator, value))
                case ast.For(target=target, iter=iterable):
                    self._assign(target, iterable)
                    self._read_loop(statement.body)
                case ast.While():
                    self._read_while(statement)
                case ast.If():
                    self.read([*statement.body, *statement.orelse])
                case ast.Return(value=ast.expr() as value):
                    self.returned |= self._marks(value)
                case ast.Expr(value=value):
                    self._marks(value)

    def _read_loop(self, body: list[ast.stmt]) -> None:
        outer, self.in_loop, self.usage.has_loop = self.in_loop, True, True
        self.read(body)
        self.in_loop = outer

    def _read_while(self, loop: ast.While) -> None:
        self.usage.loop_divisors |= _named(self._marks(loop.test), "divided_by")
        tested = {node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)}
        self._read_loop(loop.body)
        for statement in loop.body:
            match statement:
                case (
                    ast.AugAssign(target=ast.Name(id=name), value=step)
                    | ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(right=step))
                ) if name in tested:
                    self.usage.loop_steps |= _named(self._marks(step))

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for part, item in zip(target.elts, value.elts, strict=False):
                self._assign(part, item)
            return
        marks = self._marks(value)
        self.variables |= {n.id: marks for n in ast.walk(target) if isinstance(n, ast.Name)}

    def _marks(self, node: ast.AST) -> _Marks:
        match node:
            case ast.Name(id=name) if name in self.variables:
                return self.variables[name]
            case ast.Name(id=name):
                self.usage.names.add(name)
                return frozenset({_Mark("name", name)})
            case ast.Constant(value=int(number)):
                return frozenset({_Mark("number", str(number))})
            case ast.Call():
                return self._call(node)
            case ast.Subscript(value=block, slice=ast.Tuple(elts=indices)):
                axis = next((i for i, x in enumerate(indices) if isinstance(x, ast.Slice)), 0)
                marks = self._marks(block)
                if len(_shape(marks)) > 1:
                    return marks
                return frozenset(m._replace(axis=axis) if m.kind == "lanes" else m for m in marks)
            case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
                return self._divide(self._marks(left), self._marks(right))
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return self._multiply(self._marks(left), self._marks(right))
            case (
                ast.Compare(left=left, comparators=[right])
                | ast.BinOp(left=left, op=ast.Mod(), right=right)
            ):
                return self._bound(self._marks(left), self._marks(right))
        return _NONE.union(*map(self._marks, ast.iter_child_nodes(node)))

    def _divide(self, length: _Marks, divisor: _Marks) -> _Marks:
        if _axes(length):
            self.usage.program_divisors |= _named(divisor)
        else:
            self.usage.spans |= {(d, n) for d in _named(divisor) for n in _named(length)}
        return length | {_Mark("divided_by", name) for name in _named(divisor)}

    def _multiply(self, left: _Marks, right: _Marks) -> _Marks:
        for index, factor in ((left, right), (right, left)):
            if not _shape(index):
                self.usage.strides |= {(n, axis) for n in _named(factor) for axis in _axes(index)}
        return left | right

    def _bound(self, offsets: _Marks, length: _Marks) -> _Marks:
        self.usage.spans |= {(size, name) for size in _shape(offsets) for name in _named(length)}
        return offsets | length

    def _block(self, dimensions: list[_Marks]) -> _Marks:
        self.usage.extents |= _named(_NONE.union(*dimensions))
        return frozenset(
            _Mark("lanes", name, axis)
            for axis, marks in enumerate(dimensions)
            for name in _named(marks) or _named(marks, "number")
        )

    def _dimensions(self, shape: ast.expr) -> list[_Marks]:
        parts = shape.elts if isinstance(shape, ast.Tuple | ast.List) else [shape]
        return [self._marks(part) for part in parts]

    def _call(self, call: ast.Call) -> _Marks:
        callee = name_of(call)
        args = [self._marks(arg) for arg in call.args]
        named = {k.arg: self._marks(k.value) for k in call.keywords if k.arg}
        written = {k.arg: k.value for k in call.keywords}
        owner = self._marks(call.func.value) if isinstance(call.func, ast.Attribute) else _NONE
        if isinstance(call.func, ast.Name) and callee in self.functions:
            return self._enter(self.functions[callee], args, named)
        match callee, args:
            case "program_id", _:
                return frozenset({_Mark("program", axis=_axis(call))})
            case "num_programs", _:
                self.usage.counted_axes.add(_axis(call))
                return _NONE
            case "arange", [*_, end]:
                return self._block([end])
            case "zeros" | "full", _ if shape := written.get("shape", next(iter(call.args), None)):
                self.usage.accumulators.append(_shape(self._block(self._dimensions(shape))))
                return _NONE
            case "make_block_ptr" | "make_tensor_descriptor", _:
                place = 4 if callee == "make_block_ptr" else 3
                shape = written.get("block_shape", next(iter(call.args[place:]), None))
                return self._block(self._dimensions(shape)) if shape else _NONE
            case "load", _:
                self.usage.loads.append((_shape(owner.union(*args[:1])), self.in_loop))
                return _NONE
            case "cdiv", [length, divisor]:
                return self._divide(length, divisor)
            case "range" | "static_range", _:
                self.usage.loop_steps |= _named(_NONE.union(*args[2:], named.get("step", _NONE)))
                self.usage.loop_divisors |= _named(_NONE.union(*args[:2]), "divided_by")
                self.usage.stages |= _named(named.get("num_stages", _NONE))
            case "min" | "minimum", _:
                self.usage.clamps |= _named(_NONE.union(*args))
            case "swizzle2d", [row, column, *_, group]:
                self.usage.clamps |= _named(group)
                self.usage.program_divisors |= _named(group)
                return row | column
        return owner.union(*args, *named.values())

    def _enter(
        self, function: ast.FunctionDef, args: list[_Marks], named: dict[str, _Marks]
    ) -> _Marks:
        if function.name in self.callers or len(self.callers) > _DEEPEST_CALL:
            return _NONE
        names = [parameter.arg for parameter in function.args.args]
        variables = dict.fromkeys(names, _NONE) | dict(zip(names, args, strict=False)) | named
        callers = (*self.callers, function.name)
        reader = _Reader(self.usage, self.functions, variables, callers, self.in_loop)
        reader.read(function.body)
        return reader.returned
