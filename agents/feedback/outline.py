"""What a kernel file's syntax shows of its algorithm."""

import ast
from collections import defaultdict
from dataclasses import dataclass

from flopsmith.pysource.parsing import parse

_SIZE_ARITHMETIC = {"cdiv", "next_power_of_2", "min", "max", "dict", "int", "Config", "constexpr"}


@dataclass(frozen=True)
class Outline:
    algorithm: tuple[str, ...]
    """Equal for two files that differ only in parameters, comments and layout."""
    launch_lines: list[int]
    pass_lines: list[int]
    """The loops of the longest series that loads from one pointer."""
    operations: set[str]
    """The functions that kernels call, by their last name."""
    has_tiles: bool
    """Whether any kernel indexes in two dimensions."""


def outline(source: str) -> Outline | None:
    tree = parse(source)
    if tree is None:
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    kernels = [f for f in functions if any("jit" in _name(d) for d in f.decorator_list)]
    host_calls = [call for f in functions if f not in kernels for call in _calls(f)]
    launches = [call for call in host_calls if isinstance(call.func, ast.Subscript)]
    try:
        bodies = [ast.dump(_Unsized().visit(node)) for kernel in kernels for node in _code(kernel)]
        host = sorted(
            _host_step(call) for call in host_calls if _name(call) not in _SIZE_ARITHMETIC
        )
    except RecursionError:
        return None
    return Outline(
        algorithm=(*bodies, *host),
        launch_lines=sorted(call.lineno for call in launches),
        pass_lines=max(map(_passes, kernels), key=len, default=[]),
        operations={_name(call) for kernel in kernels for call in _calls(kernel)},
        has_tiles=any("Constant(value=None), Slice" in body for body in bodies),
    )


class _Unsized(ast.NodeTransformer):
    """Removes the parameters that are written inside a kernel."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if isinstance(node.value, ast.Constant) and isinstance(node.value.value, int):
            node.value = None
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        return None if node.arg in ("num_stages", "loop_unroll_factor") else node


def _host_step(call: ast.Call) -> str:
    if not isinstance(call.func, ast.Subscript):
        return _name(call)
    values = [ast.unparse(a) for a in call.args if not isinstance(a, ast.Constant)]
    return f"{_name(call.func.value)}({[value for value in values if not value.isupper()]})"


def _passes(kernel: ast.FunctionDef) -> list[int]:
    loops: dict[str, list[int]] = defaultdict(list)
    for loop in kernel.body:
        if isinstance(loop, ast.For | ast.While):
            span = ast.dump(loop.iter) if isinstance(loop, ast.For) else ""
            loads = [call for call in _calls(loop) if _name(call) == "load" and call.args]
            for pointer in {_base(call.args[0]) for call in loads}:
                loops[pointer + span].append(loop.lineno)
    return max(loops.values(), key=len, default=[])


def _base(address: ast.expr) -> str:
    while isinstance(address, ast.BinOp):
        address = address.left
    return _name(address)


def _code(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[1:] if ast.get_docstring(function) else function.body


def _calls(scope: ast.FunctionDef | ast.For | ast.While) -> list[ast.Call]:
    return [node for part in scope.body for node in ast.walk(part) if isinstance(node, ast.Call)]


def _name(node: ast.expr) -> str:
    match node:
        case ast.Call(func=function):
            return _name(function)
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return ""
