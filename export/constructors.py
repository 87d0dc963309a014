"""Lets the winner's methods run on a module that the user's own `__init__` has built.

The original's `forward`, and the user's checkpoints, need its submodules and the names of its
weights, whatever the winner made of them.
"""

import ast
from collections.abc import Callable, Mapping, Set

import libcst as cst
from libcst.helpers import get_full_name_for_node

from flopsmith.export.branches import lines_of, with_lines
from flopsmith.export.statements import Statement


class Constructor:
    def __init__(
        self, old: Statement, new: Statement, weights: Mapping[str, str], new_classes: Set[str]
    ) -> None:
        """`weights` has the original's name for each that the winner renamed."""
        self._old, self._new = old, new
        self._paths = dict(weights)
        for theirs, own in weights.items():
            (module, _, last), (own_module, _, own_last) = (
                p.rpartition(".") for p in (theirs, own)
            )
            if module and own_module and last == own_last:
                self._paths[module] = own_module
        self._taken = _attributes_set(old.tree) | {path.partition(".")[0] for path in weights}
        self._replaced = {
            name: kind
            for name, kind in _submodules(new.tree).items()
            if kind in new_classes and name in self._taken
        }

    def merged(self, renamed: Callable[[str], str]) -> Statement:
        """The original, and then the winner's lines that set attributes of its own."""
        module = cst.parse_module(self._old.text)
        old = cst.ensure_type(module.body[0], cst.FunctionDef)
        new = cst.ensure_type(cst.parse_module(renamed(self._new.text)).body[0], cst.FunctionDef)
        own = (single for line in lines_of(old) for single in _one_by_one(line))
        known = {Statement(module.code_for_node(line)).meaning for line in own}
        added: list[cst.BaseStatement] = []
        wanted: set[str] = set()
        theirs = [single for line in lines_of(new) for single in _one_by_one(line)]
        for line in reversed(theirs):
            statement = Statement(module.code_for_node(line))
            attributes = _attributes_set(statement.tree)
            if statement.meaning in known or attributes & self._taken:
                continue
            if attributes or statement.binds & wanted:
                added.insert(0, cst.ensure_type(line.visit(self._rewiring()), type(line)))
                wanted |= statement.uses
        merged = with_lines(old, [*lines_of(old), *added])
        return Statement(module.with_changes(body=[merged]).code)

    def rewired(self, method: str) -> str:
        return cst.parse_module(method).visit(self._rewiring()).code

    @property
    def rewires(self) -> set[str]:
        """The attributes that mean something else to the winner."""
        return {path.partition(".")[0] for path in (*self._paths, *self._replaced)}

    def _rewiring(self) -> "_Rewiring":
        return _Rewiring(self._paths, self._replaced)


class _Rewiring(cst.CSTTransformer):
    def __init__(self, paths: Mapping[str, str], replaced: Mapping[str, str]) -> None:
        self._paths = {_on_self(theirs): _on_self(own) for theirs, own in paths.items()}
        self._replaced = {f"self.{name}": kind for name, kind in replaced.items()}

    def leave_Attribute(
        self, original_node: cst.Attribute, updated_node: cst.Attribute
    ) -> cst.BaseExpression:
        own = self._paths.get(cst.Module([]).code_for_node(original_node))
        return cst.parse_expression(own) if own else updated_node

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        """The winner's stand-in for a submodule works on the weights of the original one."""
        kind = self._replaced.get(get_full_name_for_node(original_node.func) or "")
        if kind is None:
            return updated_node
        arguments = [cst.Arg(updated_node.func), *updated_node.args]
        return cst.Call(cst.parse_expression(f"{kind}.forward"), arguments)


def _one_by_one(line: cst.BaseStatement) -> list[cst.BaseStatement]:
    """`a, b = x, y` as two lines."""
    match line:
        case cst.SimpleStatementLine(
            [cst.Assign([cst.AssignTarget(cst.Tuple(targets))], cst.Tuple(values))]
        ) if len(targets) == len(values):
            return [
                cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(target)], value.value)])
                for element, value in zip(targets, values, strict=True)
                if isinstance(target := element.value, cst.BaseAssignTargetExpression)
            ]
    return [line]


def _on_self(path: str) -> str:
    steps = (f"[{step}]" if step.isdigit() else f".{step}" for step in path.split("."))
    return "self" + "".join(steps)


def _attributes_set(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                names.add(name)
            case ast.Call(
                func=ast.Attribute(value=ast.Name("self"), attr=method),
                args=[ast.Constant(str(name)), *_],
            ) if method.startswith(("register_", "add_module")):
                names.add(name)
    return names


def _submodules(tree: ast.AST) -> dict[str, str]:
    """For each `self.name = Kind(...)`, the name and the kind."""
    found = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign(
                targets=[ast.Attribute(value=ast.Name("self"), attr=name)],
                value=ast.Call(func=ast.Name(kind)),
            ):
                found[name] = kind
    return found
