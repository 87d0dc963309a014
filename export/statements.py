"""A module as a list of top-level statements, each with the names that it binds and uses."""

import ast
import symtable
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import libcst as cst

from flopsmith.pysource.parsing import parse_python

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IN_PLACE = {"append", "extend", "insert", "update", "add", "setdefault", "sort", "reverse", "pop"}


@dataclass(frozen=True, eq=False)
class Statement:
    text: str
    """With the comments and blank lines above it."""

    @cached_property
    def tree(self) -> ast.Module:
        return parse_python(self.text)

    @cached_property
    def meaning(self) -> str:
        """Equal for statements that differ only in layout, comments and docstrings."""
        tree = parse_python(self.text)
        for node in ast.walk(tree):
            if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
                del node.body[0]
        return ast.dump(tree)

    @property
    def name(self) -> str | None:
        """Of the function or class that it defines."""
        node = self.tree.body[0]
        return node.name if isinstance(node, _DEFINITIONS) else None

    @property
    def is_import(self) -> bool:
        return all(isinstance(each, ast.Import | ast.ImportFrom) for each in self.tree.body)

    @property
    def is_docstring(self) -> bool:
        return ast.get_docstring(self.tree) is not None

    @property
    def is_main_block(self) -> bool:
        node = self.tree.body[0]
        return isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)

    @cached_property
    def imports(self) -> dict[str, str]:
        """What each name that it imports stands for."""
        found = {}
        for node in _outside_functions(self.tree):
            if isinstance(node, ast.Import):
                for each in node.names:
                    package = each.name.partition(".")[0]
                    found[each.asname or package] = each.name if each.asname else package
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                found |= {e.asname or e.name: f"{source}.{e.name}" for e in node.names}
        return found

    @cached_property
    def binds(self) -> frozenset[str]:
        if self.is_main_block:
            return frozenset()
        names = set(self.imports)
        for node in _outside_functions(self.tree):
            if isinstance(node, _DEFINITIONS):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
        for node in ast.walk(self.tree):
            names.update(node.names if isinstance(node, ast.Global) else ())
        return frozenset(names)

    @cached_property
    def alters(self) -> frozenset[str]:
        """Names whose value it changes in place, as `CONFIGS.append(...)` does."""
        targets: list[ast.expr] = []
        for node in () if self.is_main_block else _outside_functions(self.tree):
            match node:
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    targets.append(node.value)
                case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _IN_PLACE:
                    targets.append(owner)
        return frozenset(each.id for each in targets if isinstance(each, ast.Name))

    @cached_property
    def uses(self) -> frozenset[str]:
        return frozenset(_globals_in(symtable.symtable(self.text, "<statement>", "exec")))


@dataclass(frozen=True)
class File:
    header: str
    """The comments above the first statement."""
    body: list[Statement]
    footer: str

    @classmethod
    def of(cls, source: str) -> "File":
        module = cst.parse_module(source if source.endswith("\n") else source + "\n")
        header, footer = (
            "".join(map(module.code_for_node, lines)) for lines in (module.header, module.footer)
        )
        return cls(header, [Statement(module.code_for_node(each)) for each in module.body], footer)

    @property
    def text(self) -> str:
        return self.header + "".join(each.text for each in self.body) + self.footer


def reached(body: Sequence[Statement], names: Iterable[str]) -> list[Statement]:
    """The statements that these names need, in their order."""
    needed = {*names, "*"}
    while True:
        found = [each for each in body if (each.binds | each.alters) & needed]
        more = needed.union(*(each.uses for each in found))
        if more == needed:
            return found
        needed = more


def bound_by(body: Iterable[Statement]) -> set[str]:
    return {name for each in body for name in each.binds}


def used_by(body: Iterable[Statement]) -> set[str]:
    return {name for each in body for name in each.uses}


def unused_name(wanted: str, taken: set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _outside_functions(child)


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    # In a class body, `BLOCK = BLOCK` reads the global.
    is_class = table.get_type() == "class"
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or is_class):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_in(child)
