"""Renames a module's globals or a function's parameters, and nothing that is merely spelt alike."""

from collections.abc import Iterable, Mapping

import libcst as cst
from libcst.metadata import Assignment, BaseAssignment, MetadataWrapper, ScopeProvider


def rename_globals(source: str, names: Mapping[str, str]) -> str:
    """The names need not be defined in `source`."""
    if not names:
        return source
    stand_ins = "".join(f"{name} = None\n" for name in names)
    wrapper = MetadataWrapper(cst.parse_module(f"{source.rstrip()}\n"))
    wrapper = MetadataWrapper(
        wrapper.module.with_changes(body=[*cst.parse_module(stand_ins).body, *wrapper.module.body])
    )
    scope = wrapper.resolve(ScopeProvider)[wrapper.module]
    assert scope is not None
    renamed = wrapper.module.visit(_Renamer(names, scope.assignments, rename_imports=True))
    return renamed.with_changes(body=renamed.body[len(names) :]).code


def rename_parameters(function: cst.FunctionDef, names: Mapping[str, str]) -> cst.FunctionDef:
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
        for each in assignments:
            if each.name.partition(".")[0] in names and isinstance(each, Assignment):
                self._nodes |= {_head(access.node) for access in each.references}
                self._nodes |= {each.node, getattr(each.node, "name", each.node)}
                if rename_imports and isinstance(each.node, cst.Import | cst.ImportFrom):
                    self._nodes |= set(each.node.children)

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        if original_node not in self._nodes:
            return updated_node
        return updated_node.with_changes(value=self._new(updated_node.value))

    def leave_Global(self, original_node: cst.Global, updated_node: cst.Global) -> cst.Global:
        items = [e.with_changes(name=cst.Name(self._new(e.name.value))) for e in updated_node.names]
        return updated_node.with_changes(names=items)

    def leave_ImportAlias(
        self, original_node: cst.ImportAlias, updated_node: cst.ImportAlias
    ) -> cst.ImportAlias:
        bound = original_node.evaluated_alias or original_node.evaluated_name
        if original_node not in self._nodes or bound not in self._names:
            return original_node
        return original_node.with_changes(asname=cst.AsName(cst.Name(self._names[bound])))

    def _new(self, name: str) -> str:
        return self._names.get(name, name)


def _head(node: cst.CSTNode) -> cst.CSTNode:
    while isinstance(node, cst.Attribute):
        node = node.value
    return node
