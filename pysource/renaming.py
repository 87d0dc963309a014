"""Rewrites source: replaces nodes, and renames a name without touching others spelt alike."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.metadata import Assignment, BaseAssignment, MetadataWrapper, ScopeProvider


def unused_name(wanted: str, taken: Set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def replace_nodes(
    source: str, matcher: matchers.BaseMatcherNode, change: Callable[[Any], cst.CSTNode]
) -> str:
    """`source` with `change(node)` in the place of each node that matches."""
    tree = matchers.replace(cst.parse_module(source), matcher, lambda node, _: change(node))
    return cst.ensure_type(tree, cst.Module).code


def rename_globals(source: str, names: Mapping[str, str]) -> str:
    """`source` with these new names. The old ones need not be defined in it."""
    if not names:
        return source
    definitions = cst.parse_module("".join(f"{name} = None\n" for name in names)).body
    module = cst.parse_module(f"{source.rstrip()}\n")
    module = module.with_changes(body=[*definitions, *module.body])
    # A tree that has just been parsed has no node twice, so it needs no copy.
    scope = MetadataWrapper(module, unsafe_skip_copy=True).resolve(ScopeProvider)[module]
    assert scope is not None
    renamed = module.visit(_Renamer(names, scope.assignments, rename_imports=True))
    return renamed.with_changes(body=renamed.body[len(names) :]).code


def rename_parameters(function: cst.FunctionDef, names: Mapping[str, str]) -> cst.FunctionDef:
    if not names:
        return function
    wrapper = MetadataWrapper(cst.Module([function]))
    copy = cst.ensure_type(wrapper.module.body[0], cst.FunctionDef)
    scope = wrapper.resolve(ScopeProvider)[copy.body]
    assert scope is not None
    renamed = copy.visit(_Renamer(names, scope.assignments, rename_imports=False))
    return cst.ensure_type(renamed, cst.FunctionDef)


class _Renamer(cst.CSTTransformer):
    def __init__(
        self, names: Mapping[str, str], assignments: Iterable[BaseAssignment], rename_imports: bool
    ) -> None:
        self._names = names
        self._nodes: set[cst.CSTNode] = set()
        for assignment in assignments:
            if assignment.name.partition(".")[0] in names and isinstance(assignment, Assignment):
                node = assignment.node
                self._nodes |= {_head(access.node) for access in assignment.references}
                self._nodes |= {node, getattr(node, "name", node)}
                if rename_imports and isinstance(node, cst.Import | cst.ImportFrom):
                    self._nodes |= set(node.children)

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        return self._renamed(updated_node) if original_node in self._nodes else updated_node

    def leave_Global(self, original_node: cst.Global, updated_node: cst.Global) -> cst.Global:
        items = [item.with_changes(name=self._renamed(item.name)) for item in updated_node.names]
        return updated_node.with_changes(names=items)

    def leave_ImportAlias(
        self, original_node: cst.ImportAlias, updated_node: cst.ImportAlias
    ) -> cst.ImportAlias:
        bound = original_node.evaluated_alias or original_node.evaluated_name
        if original_node not in self._nodes or bound not in self._names:
            return original_node
        return original_node.with_changes(asname=cst.AsName(cst.Name(self._names[bound])))

    def _renamed(self, name: cst.Name) -> cst.Name:
        return name.with_changes(value=self._names.get(name.value, name.value))


def _head(node: cst.CSTNode) -> cst.CSTNode:
    while isinstance(node, cst.Attribute):
        node = node.value
    return node
