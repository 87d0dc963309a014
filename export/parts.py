"""A file as the parts that a patch keeps or replaces: statements, and the members of classes."""

import ast
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node

from flopsmith.pysource.renaming import rename_globals, replace_nodes
from flopsmith.pysource.statements import Statement

_SELVES = frozenset({"self", "cls", "super", "type"})


@dataclass(frozen=True, eq=False)
class Part:
    """A top-level statement, or a member of a class. Any member's name starts with a dot."""

    statement: Statement
    objects: Set[str]
    """The globals whose attributes may be members."""
    owner: str | None = None
    """The class of a member."""
    node: cst.BaseStatement | None = None
    """Of a member, with its layout in the class."""

    @property
    def text(self) -> str:
        return self.statement.text

    @cached_property
    def names(self) -> frozenset[str]:
        statement = self.statement
        names = {statement.name} if statement.name else statement.defines
        return frozenset(f".{name}" if self.owner else name for name in names)

    @cached_property
    def uses(self) -> frozenset[str]:
        attributes = (
            node.attr
            for node in ast.walk(self.statement.tree)
            if isinstance(node, ast.Attribute)
            and ast.unparse(node.value).partition(".")[0].partition("(")[0].partition("[")[0]
            in _SELVES | self.objects
        )
        # In a class body, a bare name may be an earlier member.
        bare = self.statement.uses if self.owner and not self.statement.name else ()
        return self.statement.uses | {f".{name}" for name in (*attributes, *bare)}

    def meaning_of(self, name: str) -> tuple[str | None, str]:
        """Equal for parts that give `name` the same value."""
        return self.owner, self.statement.imports.get(name) or self.statement.meaning

    def with_text(self, text: str) -> "Part":
        return self if text == self.text else Part(Statement(text), self.objects, self.owner)

    def renamed(self, names: Mapping[str, str]) -> "Part":
        """The part with these new names for globals and members, its own among them."""
        names = {old: new for old, new in names.items() if old in self.uses | self.names}
        members = {old[1:]: new[1:] for old, new in names.items() if old.startswith(".")}
        bare = {old: new for old, new in names.items() if not old.startswith(".")}
        if self.owner and not self.statement.name:
            bare |= members
        own = self.statement.name if self.owner else None
        # By itself a method looks like a global function, and would hide a global of its name.
        text = _named(self.text, "method__") if own else self.text
        text = rename_globals(text, bare)
        if members:
            text = replace_nodes(text, matchers.Attribute(), partial(self._renamed_member, members))
        return self.with_text(_named(text, members.get(own, own)) if own else text)

    def _renamed_member(self, names: Mapping[str, str], node: cst.Attribute) -> cst.Attribute:
        root, name = (get_full_name_for_node(node) or "").partition(".")[0], node.attr.value
        if root not in _SELVES | self.objects or name not in names:
            return node
        return node.with_changes(attr=cst.Name(names[name]))


def members_of(statement: Statement, objects: Set[str]) -> list[Part]:
    module = cst.parse_module(statement.text)
    block = cst.ensure_type(class_in(module).body, cst.IndentedBlock)
    return [
        Part(Statement(module.code_for_node(node)), objects, statement.name, node)
        for node in block.body
    ]


def with_members(statement: Statement, members: Iterable[Part]) -> Statement:
    """The class with these members in the place of its own."""
    module = cst.parse_module(statement.text)
    body = [member.node or as_member(member.text) for member in members]
    old = class_in(module)
    new = old.with_changes(body=old.body.with_changes(body=body))
    return Statement(module.with_changes(body=[new]).code)


def has_members(statement: Statement) -> bool:
    """Whether it is a class that can have instances. An `autograd.Function` is one part."""
    if not isinstance(statement.node, ast.ClassDef) or is_autograd_function(statement):
        return False
    return isinstance(class_in(cst.parse_module(statement.text)).body, cst.IndentedBlock)


def is_autograd_function(statement: Statement) -> bool:
    bases = statement.node.bases if isinstance(statement.node, ast.ClassDef) else []
    return any(ast.unparse(base).endswith("Function") for base in bases)


def names_of(parts: Iterable[Part]) -> set[str]:
    return {name for part in parts for name in part.names}


def needed_by(roots: Iterable[Part], parts: Sequence[Part]) -> set[Part]:
    """The roots, and those of `parts` that they use, however indirectly."""
    found = set(roots)
    while True:
        names = {name for part in found for name in part.uses | part.names}
        if not (more := {part for part in parts if part.names & names} - found):
            return found
        found |= more


def class_in(module: cst.Module) -> cst.ClassDef:
    return cst.ensure_type(module.body[0], cst.ClassDef)


def as_member(text: str) -> cst.BaseStatement:
    module = cst.parse_module(text)
    above = [line.with_changes(indent=bool(line.comment)) for line in module.header]
    return module.body[0].with_changes(leading_lines=above)


def _named(definition: str, name: str) -> str:
    module = cst.parse_module(definition)
    return module.with_changes(body=[module.body[0].with_changes(name=cst.Name(name))]).code
