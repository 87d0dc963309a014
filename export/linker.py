"""Puts what is needed of several files into one, renaming whatever would collide."""

import ast
import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node

from flopsmith.export.outcome import NoModule
from flopsmith.pysource.parsing import parse_python
from flopsmith.pysource.renaming import rename_globals, replace_nodes, unused_name
from flopsmith.pysource.statements import (
    File,
    Statement,
    names_bound,
    names_imported,
    names_used,
    reached,
    text_of,
)
from flopsmith.pysource.syntax import add_keywords, keywords, last_name

_ROOT = Path(__file__).parents[1]
_IMPORT = matchers.SimpleStatementLine([matchers.Import() | matchers.ImportFrom()])
_ARITHMETIC = matchers.Name("cdiv") | matchers.Name("next_power_of_2")
_HOST_ARITHMETIC = _ARITHMETIC | matchers.Attribute(attr=_ARITHMETIC)
_ONLY_RETURNS = matchers.FunctionDef(
    decorators=[], body=matchers.IndentedBlock([matchers.SimpleStatementLine([matchers.Return()])])
)
_PRECISION_POSITION = 3
"""Of `input_precision` among the parameters of `tl.dot`."""


@dataclass(frozen=True)
class Linked:
    """One file's share of the output."""

    text: str
    """Without its imports."""
    names: dict[str, str]
    """What each of its globals is called now."""


class Linker:
    """Keeps the names and imports of one output file, as sources are added to it."""

    def __init__(self, reserved: Iterable[str], imports: str) -> None:
        self._taken = {*dir(builtins), *reserved}
        self._imported: dict[str, str] = {}
        self._imports: set[tuple[str, str]] = set()
        """Each module that something is imported from, or "", with that alias."""
        self.add(imports, names_bound(File.of(imports).body), "")

    def add(
        self, source: str, wanted: Iterable[str], suffix: str, marks_all: bool = False
    ) -> Linked:
        """Takes what the `wanted` names need from `source`.

        A name gets the suffix if it is taken. With `marks_all`, all but imports do.
        """
        body = File.of(source).body
        effects = [statement for statement in body if _is_needed_for_its_effect(statement)]
        needed = {*reached(body, {*wanted, *names_used(effects)}), *effects}
        body = [statement for statement in body if statement in needed]
        own = names_bound(body) - {"*"}
        defined = names_bound(statement for statement in body if not statement.is_import)
        imported = {
            name: what for name, what in names_imported(body).items() if name not in defined
        }
        names = {}
        for name in sorted(own):
            is_shared = name in imported and self._imported.get(name) == imported[name]
            is_free = name not in self._taken and not (marks_all and name in defined)
            new = name if is_shared or is_free else unused_name(name + suffix, self._taken | own)
            names[name] = new
            self._taken.add(new)
            if name in imported:
                self._imported[new] = imported[name]
        if renames := {name: new for name, new in names.items() if new != name}:
            body = File.of(rename_globals(text_of(body), renames)).body
        for node in (node for s in body if s.is_import for node in s.tree.body):
            assert isinstance(node, ast.Import | ast.ImportFrom)
            module = node.module or "" if isinstance(node, ast.ImportFrom) else ""
            self._imports |= {(module, ast.unparse(alias)) for alias in node.names}
        return Linked(text_of(s for s in body if not s.is_import).strip("\n"), names)

    def new_name(self, wanted: str) -> str:
        name = unused_name(wanted, self._taken)
        self._taken.add(name)
        return name

    @property
    def imports(self) -> str:
        """Of all that was added, in the usual groups."""
        lines: dict[tuple[str, str], list[str]] = defaultdict(list)
        for module, alias in sorted(self._imports):
            stands_alone = not module or alias == "*"
            lines[module, alias * stands_alone].append(alias)
        groups: dict[int, list[str]] = defaultdict(list)
        for (module, _), aliases in lines.items():
            package = re.split(r"[ .]", module or aliases[0])[0]
            rank = 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2
            groups[rank].append(f"from {module} " * bool(module) + f"import {', '.join(aliases)}")
        return "\n\n".join("\n".join(groups[rank]) for rank in sorted(groups))


def _is_needed_for_its_effect(statement: Statement) -> bool:
    sets_allocator = ast.unparse(statement.tree).startswith("triton.set_allocator(")
    return sets_allocator or statement.is_future_import


def runtime_source(file: str, without: tuple[str, ...] = ()) -> str:
    """A file of the export runtime as one source, with the worker's files that it imports.

    The names `without` are left undefined, and so is all that they take from the protocol.
    """
    return worker_source(f"export.runtime.{file}", without)


@cache
def worker_source(file: str, without: tuple[str, ...] = (), with_protocol: bool = False) -> str:
    """Likewise for any file of the worker, such as `model.trajectory`."""
    copied = ("flopsmith.worker.", *["flopsmith.protocol."] * with_protocol)
    sources: dict[str, str] = {}
    private: set[str] = set()

    def read(module: str) -> None:
        path, kept = _path_of(module).with_suffix(".py"), []
        for statement in File.of(path.read_text(encoding="utf-8")).body:
            origin = (
                (statement.node.module or "") if isinstance(statement.node, ast.ImportFrom) else ""
            )
            is_a_folder = origin.startswith(copied) and _path_of(origin).is_dir()
            if is_a_folder or (statement.binds and statement.binds.issubset(without)):
                continue
            if origin.startswith(copied) and origin not in sources:
                read(origin)
            elif not origin.startswith("flopsmith."):
                kept.append(statement)
        # Two files may have private names alike.
        own = {name for name in names_bound(kept) if name.startswith("_")}
        own -= names_imported(kept).keys()
        renames = {name: unused_name(name, private | own) for name in sorted(own & private)}
        private.update(own, renames.values())
        sources[module] = rename_globals(text_of(kept), renames) if renames else text_of(kept)

    read(f"flopsmith.worker.{file}")
    return re.sub(r"  # type: ignore.*", "", "\n\n".join(sources.values()))


def _path_of(module: str) -> Path:
    return _ROOT.joinpath(*module.split(".")[1:])


# ---- A task's reference ----


def link_reference(linker: Linker, files: Mapping[str, str]) -> Linked:
    """Links a task's `reference`, with what it takes from the files beside task.py."""
    inliner = _Inliner(linker, files)
    names = inliner.link("task", {"reference"}).names
    return Linked("\n\n\n".join(inliner.texts), names)


class _Inliner:
    """Turns each import of a task's file into assignments from the linked copy of that file."""

    def __init__(self, linker: Linker, files: Mapping[str, str]) -> None:
        self._linker = linker
        self._bodies = {
            name.removesuffix(".py"): File.of(text).body
            for name, text in files.items()
            if name.endswith(".py")
        }
        self._open: list[str] = []
        self.texts: list[str] = []

    def link(self, module: str, wanted: set[str]) -> Linked:
        if module in self._open:
            raise NoModule("not_an_op", f"the task's file {module}.py is imported in a circle")
        self._open.append(module)
        source = text_of(reached(self._bodies[module], wanted))
        nodes = ast.walk(parse_python(source))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        source = replace_nodes(source, _IMPORT, lambda line: self._inline(line, attributes))
        self._open.pop()
        linked = self._linker.add(f"import types\n{source}", wanted, f"_{module}", module != "task")
        self.texts.append(linked.text)
        return linked

    def _inline(self, line: cst.SimpleStatementLine, attributes: set[str]) -> cst.CSTNode:
        node = parse_python(cst.Module([line]).code).body[0]
        if isinstance(node, ast.ImportFrom) and node.module in self._bodies:
            parts = self._from_import(node.module, node.names)
        elif isinstance(node, ast.Import) and any(a.name in self._bodies for a in node.names):
            parts = [self._import(alias, attributes) for alias in node.names]
        else:
            return line
        new = cst.ensure_type(cst.parse_statement("; ".join(parts)), cst.SimpleStatementLine)
        return line.with_changes(body=new.body)

    def _from_import(self, module: str, aliases: list[ast.alias]) -> list[str]:
        body = self._bodies[module]
        wanted = {alias.asname or alias.name: alias.name for alias in aliases}
        if "*" in wanted:
            wanted = {name: name for name in sorted(names_bound(body) - {"*"})}
        names = self.link(module, set(wanted.values())).names
        # Only a name that the file itself imports is still called the same.
        imports = {name: ast.unparse(s.tree) for s in reversed(body) for name in s.imports}
        return [
            imports[name] if alias == names[name] else f"{alias} = {names[name]}"
            for alias, name in wanted.items()
        ]

    def _import(self, alias: ast.alias, attributes: set[str]) -> str:
        if alias.name not in self._bodies:
            return f"import {ast.unparse(alias)}"
        wanted = attributes & names_bound(self._bodies[alias.name])
        names = self.link(alias.name, wanted).names
        members = ", ".join(f"{name}={names[name]}" for name in sorted(wanted))
        return f"{alias.asname or alias.name} = types.SimpleNamespace({members})"


# ---- The changes that code needs in order to live in the exported module ----


def with_ieee_dots(source: str) -> str:
    """Pins each `tl.dot` to the full precision it was judged in. NVIDIA's default is TF32."""
    imports = names_imported(File.of(source).body)

    def pinned(call: cst.Call) -> cst.Call:
        head, dot, rest = (get_full_name_for_node(call.func) or "").partition(".")
        named = keywords(call).keys()
        is_dot = imports.get(head, "") + dot + rest == "triton.language.dot"
        is_positional = len(call.args) - len(named) > _PRECISION_POSITION
        if not is_dot or is_positional or named & {"input_precision", "allow_tf32"}:
            return call
        return add_keywords(call, {"input_precision": "ieee"})

    return replace_nodes(source, matchers.Call(), pinned)


def with_absolute_imports(source: str, module: str | None) -> str:
    """Spells out relative imports. `module` is the source's name in the user's package."""

    def absolute(node: cst.ImportFrom) -> cst.ImportFrom:
        if not (node.relative and module):
            return node
        tail = get_full_name_for_node(node.module) if node.module else ""
        name = resolve_name(f"{'.' * len(node.relative)}{tail}", module.rpartition(".")[0])
        return node.with_changes(relative=[], module=cst.parse_expression(name))

    return replace_nodes(source, matchers.ImportFrom(), absolute)


def with_launches_through(source: str, wrapper: str) -> str:
    """Turns `kernel[grid](...)` into `wrapper(kernel)[grid](...)`. Other objects pass through."""
    module = cst.parse_module(source)
    functions = (node for node in module.body if isinstance(node, cst.FunctionDef))
    kernels = {function.name.value for function in functions if _is_jitted(function)}
    return module.visit(_LaunchWrapper(wrapper, kernels)).code


def with_plain_arithmetic(source: str, wrapper: str) -> str:
    """Turns `triton.cdiv(...)` into `wrapper(triton.cdiv)(...)`, and so `next_power_of_2`.

    Only in functions that launch a kernel: any other may be one that Triton compiles.
    """
    return cst.parse_module(source).visit(_ArithmeticWrapper(wrapper)).code


class _ArithmeticWrapper(cst.CSTTransformer):
    def __init__(self, wrapper: str) -> None:
        self._wrapper = wrapper
        self._on_host = [False]
        """For each function around the node."""

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        launches = matchers.findall(node.body, matchers.Call(matchers.Subscript()))
        # An inner function is taken for a grid if all that it does is return.
        is_a_grid = self._on_host[-1] and matchers.matches(node, _ONLY_RETURNS)
        self._on_host.append(not _is_jitted(node) and bool(launches or is_a_grid))

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        self._on_host.pop()
        return updated_node

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        function = updated_node.func
        if not (self._on_host[-1] and matchers.matches(function, _HOST_ARITHMETIC)):
            return updated_node
        return updated_node.with_changes(
            func=cst.Call(cst.Name(self._wrapper), [cst.Arg(function)])
        )


def _is_jitted(function: cst.FunctionDef) -> bool:
    return any(last_name(node.decorator) == "jit" for node in function.decorators)


class _LaunchWrapper(cst.CSTTransformer):
    def __init__(self, wrapper: str, kernels: set[str]) -> None:
        self._wrapper, self._kernels = wrapper, kernels
        self._called: set[cst.CSTNode] = set()

    def visit_FunctionDef(self, node: cst.FunctionDef) -> bool:
        return not _is_jitted(node)

    def visit_Call(self, node: cst.Call) -> None:
        self._called.add(node.func)

    def leave_Subscript(
        self, original_node: cst.Subscript, updated_node: cst.Subscript
    ) -> cst.Subscript:
        owner = updated_node.value
        is_known = isinstance(owner, cst.Name) and owner.value in self._kernels
        if not (is_known or original_node in self._called):
            return updated_node
        return updated_node.with_changes(value=cst.Call(cst.Name(self._wrapper), [cst.Arg(owner)]))
