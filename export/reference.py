"""Links a task's `reference`, with what it takes from the files beside task.py."""

import ast
from collections.abc import Mapping

import libcst as cst
from libcst import matchers

from flopsmith.export.facts import NoModule
from flopsmith.export.linker import Linked, Linker
from flopsmith.export.statements import File, bound_by, reached
from flopsmith.pysource.parsing import parse_python

_IMPORT = matchers.SimpleStatementLine([matchers.Import() | matchers.ImportFrom()])


def link_reference(linker: Linker, files: Mapping[str, str]) -> Linked:
    inliner = _Inliner(linker, files)
    names = inliner.link("task", {"reference"}).names
    return Linked("\n\n\n".join(inliner.texts), names)


class _Inliner:
    """Turns each import of a task's file into assignments from the linked copy of that file."""

    def __init__(self, linker: Linker, files: Mapping[str, str]) -> None:
        self._linker = linker
        self._files = {
            k.removesuffix(".py"): File.of(v) for k, v in files.items() if k.endswith(".py")
        }
        self._open: list[str] = []
        self.texts: list[str] = []

    def link(self, name: str, wanted: set[str]) -> Linked:
        if name in self._open:
            raise NoModule(f"the task's file {name}.py is imported in a circle")
        self._open.append(name)
        source = "".join(each.text for each in reached(self._files[name].body, wanted))
        attributes = {
            e.attr for e in ast.walk(parse_python(source)) if isinstance(e, ast.Attribute)
        }
        tree = matchers.replace(
            cst.parse_module(source), _IMPORT, lambda line, _: self._inline(line, attributes)
        )
        source = f"import types\n{cst.ensure_type(tree, cst.Module).code}"
        linked = self._linker.add(source, wanted, f"_{self._open.pop()}", marks_all=name != "task")
        self.texts.append(linked.text)
        return linked

    def _inline(self, line: cst.CSTNode, attributes: set[str]) -> cst.CSTNode:
        assert isinstance(line, cst.SimpleStatementLine)
        node = parse_python(cst.Module([line]).code).body[0]
        if isinstance(node, ast.ImportFrom) and node.module in self._files:
            parts = self._from_import(node.module, node.names)
        elif isinstance(node, ast.Import) and any(e.name in self._files for e in node.names):
            parts = [self._import(each, attributes) for each in node.names]
        else:
            return line
        new = cst.ensure_type(cst.parse_statement("; ".join(parts)), cst.SimpleStatementLine)
        return line.with_changes(body=new.body)

    def _from_import(self, module: str, aliases: list[ast.alias]) -> list[str]:
        wanted = {each.asname or each.name: each.name for each in aliases}
        if "*" in wanted:
            body = self._files[module].body
            wanted = {name: name for name in sorted(bound_by(body) - {"*"})}
        names = self.link(module, set(wanted.values())).names
        return [
            f"{alias} = {names[name]}" if alias != names[name] else self._import_of(module, name)
            for alias, name in wanted.items()
        ]

    def _import_of(self, module: str, name: str) -> str:
        """For a name that the file itself only imports."""
        return ast.unparse(next(e.tree for e in self._files[module].body if name in e.imports))

    def _import(self, alias: ast.alias, attributes: set[str]) -> str:
        if alias.name not in self._files:
            return f"import {ast.unparse(alias)}"
        wanted = attributes & bound_by(self._files[alias.name].body)
        names = self.link(alias.name, wanted).names
        members = ", ".join(f"{name}={names[name]}" for name in sorted(wanted))
        return f"{alias.asname or alias.name} = types.SimpleNamespace({members})"
