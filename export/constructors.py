"""A guarded module keeps the user's `__init__`, on which the winner's methods must then run."""

import ast
from collections.abc import Mapping, Set

import libcst as cst
from libcst.helpers import get_full_name_for_node

from flopsmith.export.branches import function_in, lines_of, with_lines
from flopsmith.pysource.statements import Statement


class Constructor:
    """Fits the winner's `__init__` and methods to a module that the user's `__init__` has built.

    The original's `forward`, and the user's checkpoints, need its submodules and the names of its
    weights, whatever the winner made of them.
    """

    def __init__(
        self, old: Statement, new: Statement, weights: Mapping[str, str], new_classes: Set[str]
    ) -> None:
        """`weights` has the original's name for each that the winner renamed."""
        self._old, self.winner = old, new
        paths = dict(weights)
        for theirs, own in weights.items():
            module, _, last = theirs.rpartition(".")
            own_module, _, own_last = own.rpartition(".")
            if module and own_module and last == own_last:
                paths[module] = own_module
        self._taken = _attributes_set(old.tree) | {path.partition(".")[0] for path in weights}
        replaced = {
            name: kind
            for name, kind in _submodules(new.tree).items()
            if kind in new_classes and name in self._taken
        }
        self._rewiring = _Rewiring(paths, replaced)
        self.rewires = {path.partition(".")[0] for path in (*paths, *replaced)}
        """The attributes that mean something else to the winner."""

    def merged(self, winner: Statement) -> Statement:
        """The original, and then the winner's lines that set attributes of its own."""
        module = cst.parse_module(self._old.text)
        old, new = function_in(module), function_in(cst.parse_module(winner.text))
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
                added.insert(0, cst.ensure_type(line.visit(self._rewiring), type(line)))
                wanted |= statement.uses
        merged = with_lines(old, [*lines_of(old), *added])
        return Statement(module.with_changes(body=[merged]).code)

    def rewired(self, method: str) -> str:
        """A method of the winner's, reading the original's weights and submodules."""
        return cst.parse_module(method).visit(self._rewiring).code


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
        """Runs the winner's replacement for a submodule on the weights of the original one."""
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
    """The attributes of `self` that the code assigns or registers."""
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
