"""A module as a list of top-level statements, each with the names that it binds and uses."""

import ast
import symtable
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import libcst as cst

from flopsmith.pysource.parsing import bound_by, parse_python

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

    @property
    def node(self) -> ast.stmt:
        """The first, where semicolons join several."""
        return self.tree.body[0]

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
        return self.node.name if isinstance(self.node, _DEFINITIONS) else None

    @property
    def is_import(self) -> bool:
        return all(isinstance(node, ast.Import | ast.ImportFrom) for node in self.tree.body)

    @property
    def is_future_import(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and self.node.module == "__future__"

    @property
    def is_docstring(self) -> bool:
        return ast.get_docstring(self.tree) is not None

    @property
    def is_main_block(self) -> bool:
        return isinstance(self.node, ast.If) and "'__main__'" in ast.unparse(self.node.test)

    @cached_property
    def imports(self) -> dict[str, str]:
        """What each name that it imports stands for."""
        found = {}
        for node in _outside_functions(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    found[bound_by(alias)] = alias.name if alias.asname else bound_by(alias)
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                found |= {bound_by(alias): f"{source}.{alias.name}" for alias in node.names}
        return found

    @cached_property
    def binds(self) -> frozenset[str]:
        """The globals that it sets. What a `__main__` block sets does not count."""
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
    def defines(self) -> frozenset[str]:
        """The globals that it sets, or changes in place as `CONFIGS.append(...)` does."""
        targets: list[ast.expr] = []
        for node in () if self.is_main_block else _outside_functions(self.tree):
            match node:
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    targets.append(node.value)
                case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _IN_PLACE:
                    targets.append(owner)
        return self.binds | {target.id for target in targets if isinstance(target, ast.Name)}

    @cached_property
    def uses(self) -> frozenset[str]:
        """The globals that it reads."""
        return frozenset(_globals_in(symtable.symtable(self.text, "<statement>", "exec")))


@dataclass(frozen=True)
class File:
    header: str
    """The comments above the first statement."""
    body: list[Statement]
    footer: str

    @classmethod
    def of(cls, source: str) -> "File":
        header, *statements, footer = _split(source)
        return cls(header, [Statement(text) for text in statements], footer)

    @property
    def text(self) -> str:
        return self.header + text_of(self.body) + self.footer


def text_of(body: Iterable[Statement]) -> str:
    return "".join(statement.text for statement in body)


def reached(body: Sequence[Statement], names: Iterable[str]) -> list[Statement]:
    """The statements that these names need, in their order."""
    needed = {*names, "*"}
    while True:
        found = [statement for statement in body if statement.defines & needed]
        if names_used(found) <= needed:
            return found
        needed |= names_used(found)


def names_bound(body: Iterable[Statement]) -> set[str]:
    return {name for statement in body for name in statement.binds}


def names_used(body: Iterable[Statement]) -> set[str]:
    return {name for statement in body for name in statement.uses}


def names_imported(body: Iterable[Statement]) -> dict[str, str]:
    return {name: target for statement in body for name, target in statement.imports.items()}


def meanings(body: Iterable[Statement]) -> set[str]:
    return {statement.meaning for statement in body}


def end_of_imports(body: Sequence[Statement]) -> int:
    """How many statements at the top are the docstring and imports."""
    code = (at for at, line in enumerate(body) if not (line.is_import or line.is_docstring))
    return next(code, len(body))


def indented_like(model: str, source: str) -> str:
    indent = cst.parse_module(model).default_indent
    return cst.parse_module(source).with_changes(default_indent=indent).code


@lru_cache(maxsize=64)
def _split(source: str) -> tuple[str, ...]:
    """The header, each statement, and the footer."""
    module = cst.parse_module(source if source.endswith("\n") else source + "\n")
    pieces = (module.header, *([statement] for statement in module.body), module.footer)
    return tuple("".join(map(module.code_for_node, piece)) for piece in pieces)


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
