"""A parsed file: where its values come from, found without running it, and edited copies of it."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import libcst as cst
from libcst import metadata

from flopsmith.pysource import syntax

Edit = tuple[cst.CSTNode, Callable[[cst.CSTNode], cst.CSTNode | cst.RemovalSentinel]]
"""A node, and what gives its replacement from the node as it is after the edits inside it."""

_WRAPPERS = ("constexpr", "int", "tuple", "list", "jit", "wrap_triton")
_MOST_LINES = 5000


class Unreadable(Exception):
    """Says why a file offers nothing to search."""


@lru_cache(maxsize=12)  # Few, since 1,000 lines take about 13 MB.
class _Parsed:
    """All that is slow to learn about a file. It never changes, so threads share it."""

    def __init__(self, source: str) -> None:
        self.module = module = cst.parse_module(source)
        self.nodes = list(syntax.walk(module))
        self.parents = {child: node for node in self.nodes for child in syntax.children(node)}
        wrapper = metadata.MetadataWrapper(module, unsafe_skip_copy=True)
        self.scopes = wrapper.resolve(metadata.ScopeProvider)
        self.positions = wrapper.resolve(metadata.PositionProvider)
        self.statement_texts: dict[cst.CSTNode, str] = {
            statement: module.code_for_node(statement) for statement in module.body
        }


class Code:
    """A Python file. Making one raises `Unreadable` for a source that is too long or broken."""

    def __init__(self, source: str) -> None:
        if source.count("\n") > _MOST_LINES:
            raise Unreadable(f"the file has over {_MOST_LINES} lines")
        try:
            self._parsed = _Parsed(source)
        except (cst.ParserSyntaxError, RecursionError, ValueError) as error:
            raise Unreadable(f"the file can't be read: {error}") from error
        self.source, self.module, self.nodes = source, self._parsed.module, self._parsed.nodes
        self.calls = [node for node in self.nodes if isinstance(node, cst.Call)]
        self._values: dict[cst.CSTNode, list[cst.CSTNode]] = {}

    def edited(self, edits: Iterable[Edit]) -> cst.Module:
        """The module after the edits. It shares every node that holds none of them."""
        return self.module.visit(_Editor(self, edits))

    def text_of(self, edited: cst.Module) -> str:
        """The same as `edited.code`, but generates only the statements that have changed."""
        known, parts = self._parsed.statement_texts, (*edited.header, *edited.body, *edited.footer)
        text = "".join(known.get(part) or edited.code_for_node(part) for part in parts)
        return text if edited.has_trailing_newline else text.removesuffix(edited.default_newline)

    def ancestors(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """The nodes around this one, the nearest first."""
        parent = self._parsed.parents.get(node)
        return [] if parent is None else [parent, *self.ancestors(parent)]

    def lines(self, node: cst.CSTNode) -> range:
        span = self._parsed.positions[node]
        return range(span.start.line, span.end.line + 1)

    def values(self, *nodes: cst.CSTNode) -> list[cst.CSTNode]:
        """What the expressions may stand for, through names, branches, tables and functions."""
        for node in nodes:
            if node not in self._values:
                self._values[node] = []  # Ends a cycle.
                sources = self._sources(node)
                self._values[node] = self.values(*sources) if sources else [node]
        return list(dict.fromkeys(value for node in nodes for value in self._values[node]))

    def results(self, function: cst.CSTNode) -> list[cst.CSTNode]:
        """What a lambda or function returns. Anything else is its own result."""
        if isinstance(function, cst.Lambda):
            return self.values(function.body)
        if not isinstance(function, cst.FunctionDef):
            return [function]
        exits = [node for node in syntax.walk(function.body) if isinstance(node, cst.Return)]
        return self.values(*(node.value for node in exits if node.value))

    def inputs(self, *nodes: cst.CSTNode) -> list[cst.CSTNode]:
        """Every node that goes into computing the expressions."""
        found: dict[cst.CSTNode, None] = {}
        pending = list(reversed(nodes))
        while pending:
            node = pending.pop()
            if node not in found:
                found[node] = None
                pending += [*self._sources(node), *reversed(self._operands(node))]
        return list(found)

    def _operands(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        match node:
            case cst.Arg(value=value) | cst.Attribute(value=value) | cst.Lambda(body=value):
                return [value]
            case cst.Call(args=args, func=cst.Name()):
                return list(args)
            case cst.Subscript(slice=index) if self._sources(node):
                return list(index)  # One entry of a table owes nothing to the others.
        return syntax.children(node)

    def _sources(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """What an expression takes its value from, one step back."""
        match node:
            case cst.Name():
                return [source for target in self._targets(node) for source in self._bound(target)]
            case cst.IfExp():
                return [node.body, node.orelse]
            case cst.Attribute(value=owner, attr=cst.Name(value="value")):
                return [owner]
            case cst.Attribute(value=cst.Name(value=owner), attr=cst.Name(value=name)):
                return self._attributes(owner, name)
            case cst.Subscript(value=table) if (index := syntax.index_of(node)) is not None:
                return [item for value in self.values(table) for item in _look_up(value, index)]
            case cst.Call(args=[only]) if syntax.is_call(node, *_WRAPPERS):
                return [only.value]
            case cst.Call(func=callee):
                functions = [v for v in self.values(callee) if isinstance(v, cst.FunctionDef)]
                return [result for function in functions for result in self.results(function)]
        return []

    def _targets(self, name: cst.Name) -> list[cst.CSTNode]:
        """The assignments that can reach this use of a name."""
        scope = self._parsed.scopes.get(name)
        if scope is None:
            return []
        assignments = [a for a in scope[name.value] if isinstance(a, metadata.Assignment)]
        targets = sorted((a.node for a in assignments), key=self._start)
        if len(targets) < 2 or any(a.scope is not scope for a in assignments):
            return targets
        around = self.ancestors(name)
        reaching = []
        for target in reversed(targets):
            above = self.ancestors(target)
            statement = next((n for n in above if isinstance(n, cst.BaseSmallStatement)), None)
            if self._start(target) > self._start(name) or statement in around:
                continue
            reaching.append(target)
            block = next(n for n in above if isinstance(n, cst.BaseSuite | cst.Module))
            if block in around and not isinstance(statement, cst.AugAssign):
                break
        return reaching[::-1]

    def _bound(self, target: cst.CSTNode) -> list[cst.CSTNode]:
        """What an assignment gives to its target."""
        if isinstance(target, cst.FunctionDef):
            return [target]
        if isinstance(target, cst.Param):
            return self._passed(target)
        match self.ancestors(target):
            case [cst.AssignTarget(), cst.Assign(value=value), *_]:
                return [value]
            case [cst.AnnAssign(value=cst.BaseExpression() as value), *_]:
                return [value]
            case [cst.For(iter=rows) | cst.CompFor(iter=rows), *_]:
                return [item for value in self.values(rows) for item in syntax.items(value)]
            case [cst.Element() as element, cst.Tuple() | cst.List() as unpacked, *_]:
                place = list(unpacked.elements).index(element)
                choices = map(syntax.items, self.values(*self._bound(unpacked)))
                return [row[place] for row in choices if len(row) == len(unpacked.elements)]
        return []

    def _passed(self, parameter: cst.Param) -> list[cst.CSTNode]:
        """What the file's own calls pass for a parameter, and its default."""
        function = self.ancestors(parameter)[1]
        if not isinstance(function, cst.FunctionDef):
            return []
        names = [p.name.value for p in syntax.parameters(function) if p.name.value != "self"]
        passed = [
            syntax.bind(call, names).get(parameter.name.value, parameter.default)
            for call in self.calls
            if syntax.is_call(call, function.name.value)
            and not isinstance(call.func, cst.Subscript)
        ]
        return [value for value in passed or [parameter.default] if value is not None]

    def _attributes(self, owner: str, name: str) -> list[cst.CSTNode]:
        """What `self.name` or `SomeClass.name` was set to."""
        classes = [node for node in self.nodes if isinstance(node, cst.ClassDef)]
        return [
            source
            for definition in classes
            if owner in ("self", definition.name.value)
            for target in self._members(definition, name)
            for source in self._bound(target)
        ]

    def _members(self, definition: cst.ClassDef, name: str) -> Iterable[cst.CSTNode]:
        for node in syntax.walk(definition.body):
            match node:
                case cst.Attribute(value=cst.Name(value="self")) if node.attr.value == name:
                    yield node
                case cst.Name() | cst.FunctionDef() if syntax.last_name(node) == name:
                    if isinstance(self._parsed.scopes.get(node), metadata.ClassScope):
                        yield node

    def _start(self, node: cst.CSTNode) -> tuple[int, int]:
        start = self._parsed.positions[node].start
        return start.line, start.column


class _Editor(cst.CSTTransformer):
    def __init__(self, code: Code, edits: Iterable[Edit]) -> None:
        self._edits = list(edits)
        self._around = {outer for node, _ in self._edits for outer in code.ancestors(node)}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._around  # LibCST copies each node that it enters.

    def on_leave(self, original_node: cst.CSTNode, updated_node: Any) -> Any:
        for node, edit in self._edits:
            if node is original_node:
                updated_node = edit(updated_node)
        return updated_node


def _look_up(table: cst.CSTNode, index: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The entry at a literal index, or every entry when the index is computed."""
    if (key := syntax.text(index)) is not None:
        return [value for name, value in syntax.entries(table).items() if name == key]
    if isinstance(table, cst.Dict):
        return [entry.value for entry in table.elements]
    place = syntax.integer(index)
    return syntax.items(table) if place is None else syntax.items(table)[place : place + 1]
