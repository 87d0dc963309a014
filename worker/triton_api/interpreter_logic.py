"""`and`, `or` and `not` on blocks: the compiler takes them by element, the interpreter as true."""

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def mend() -> None:
    # The interpreter copies its own globals into those of each kernel.
    vars(interpreter).update(_logical_and=_and, _logical_or=_or, _logical_not=_not)
    interpreter.ASTTransformer.visit_BoolOp = _visit_both
    interpreter.ASTTransformer.visit_UnaryOp = _visit_one


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _and(left: Any, right: Callable[[], Any]) -> Any:
    if _is_block(left):
        return left.logical_and(right())
    other = right() if left or isinstance(left, tl.tensor) else left
    return other.logical_and(left) if _is_block(other) else left and other


def _or(left: Any, right: Callable[[], Any]) -> Any:
    if _is_block(left):
        return left.logical_or(right())
    other = right() if not left or isinstance(left, tl.tensor) else left
    return other.logical_or(left) if _is_block(other) else left or other


def _not(value: Any) -> Any:
    return value == 0 if _is_block(value) else not value


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _visit_both(self: ast.NodeTransformer, node: ast.BoolOp) -> ast.expr:
    name = "_logical_and" if isinstance(node.op, ast.And) else "_logical_or"
    nothing = ast.arguments([], [], None, [], [], None, [])
    first, *rest = map(self.visit, node.values)
    joined = reduce(lambda left, right: _call(name, left, ast.Lambda(nothing, right)), rest, first)
    result: ast.expr = ast.copy_location(joined, node)
    return result


def _visit_one(self: ast.NodeTransformer, node: ast.UnaryOp) -> ast.AST:
    self.generic_visit(node)
    is_not = isinstance(node.op, ast.Not)
    return ast.copy_location(_call("_logical_not", node.operand), node) if is_not else node
