"""Sends one model's calls of a function elsewhere, and leaves the function and its module alone.

The model's own modules get copies of the functions that lead to it. In a copy, a call `f(x)` reads
`swap_(f)(x)`, so it does not matter whether `f` comes from a global, an attribute or a table.
"""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

Function = Callable[..., Any]


def functions_inside(function: Any) -> Iterator[FunctionType]:
    """Those that it closes over, as a decorator's wrapper does."""
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # An empty cell.
            if isinstance(cell.cell_contents, FunctionType):
                yield cell.cell_contents


class Redirection:
    """Functions, each with what is to be called in its place."""

    def __init__(self, names: Collection[str]) -> None:
        """`names` are those of all functions that will be swapped."""
        self._names = names
        self._pairs: list[tuple[Function, Function]] = []
        pairs = self._pairs

        def swap(callee: Any) -> Any:
            if isinstance(callee, MethodType):
                for old, new in pairs:
                    if callee.__func__ is old:
                        return partial(new, callee.__self__)
            elif isinstance(callee, FunctionType):
                for old, new in pairs:
                    if callee is old:
                        return new
            return callee

        self.swap = swap

    def replace(self, old: Function, new: Function) -> None:
        self._pairs.insert(0, (old, new))

    def lead_through(self, function: FunctionType, is_caller: Callable[[Any], bool]) -> None:
        """Copies it if it is a caller or wraps one. Raises `OSError` if its source is missing."""

        def leads(found: FunctionType, seen: tuple[FunctionType, ...]) -> bool:
            inner = [leads(f, (*seen, found)) for f in functions_inside(found) if f not in seen]
            if (is_on_the_way := any(inner) or is_caller(found)) and self.swap(found) is found:
                self.replace(found, self._copy(found))
            return is_on_the_way

        leads(function, ())

    def _copy(self, function: FunctionType) -> Function:
        code = function.__code__
        lines, first_line = inspect.getsourcelines(code)
        # Indented as it is, since dedenting would change its strings.
        source, is_indented = "".join(lines), lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * is_indented + source).body[0]
        definition = tree.body[0] if is_indented else tree
        if not isinstance(definition, ast.FunctionDef):
            raise OSError(f"{code.co_qualname} is no `def`")
        ast.increment_lineno(definition, first_line - 1 - is_indented)
        definition.decorator_list = []
        for node in list(ast.walk(definition)):
            if isinstance(node, ast.Call) and self._may_be_swapped(node.func, code):
                node.func = ast.Call(ast.Name("swap_", ast.Load()), [node.func], [])
        # The class gives private attributes their names.
        owner = ["", *code.co_qualname.split(".")][-2]
        outer: Any = ast.parse(
            textwrap.dedent(f"""
            def outer({", ".join(dict.fromkeys(["swap_", *code.co_freevars]))}):
                {f"global {owner}" if owner.isidentifier() else "pass"}
                class {owner if owner.isidentifier() else "_"}: pass
            """)
        )
        outer.body[0].body[1].body = [definition]
        compiled = compile(ast.fix_missing_locations(outer), code.co_filename, "exec")
        new = next(_named(code.co_name, compiled)).replace(co_qualname=code.co_qualname)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple((cells | {"swap_": CellType(self.swap)})[name] for name in new.co_freevars)
        copy = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return update_wrapper(copy, function)

    def _may_be_swapped(self, callee: ast.expr, caller: CodeType) -> bool:
        """Not a tensor's method or a library's function, which would only cost time."""
        if isinstance(callee, ast.Name):
            return not hasattr(builtins, callee.id)
        if isinstance(callee, ast.Attribute):
            is_own = isinstance(callee.value, ast.Name) and callee.value.id == "self"
            return is_own or callee.attr in self._names
        return True


def _named(name: str, code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if inner.co_name == name and "." in inner.co_qualname:
                yield inner
            yield from _named(name, inner)
