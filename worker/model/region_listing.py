"""The source that a call ran, without its idle branches, and with the values that it had."""

import ast
import inspect
import sys
import sysconfig
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.model.region_call import Unfit
from flopsmith.worker.tensors import describe

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LAYERS = "torch.nn.modules."
_MOST_NOTE_CHARS = 200
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@dataclass
class Function:
    """One that ran."""

    code: CodeType
    space: dict[str, Any]
    tree: ast.FunctionDef | ast.Lambda | None
    statements: dict[int, ast.stmt]
    """The innermost one at each line of its file."""
    given: str = ""
    calls: int = 0
    runs: Counter[ast.stmt] = field(default_factory=Counter)
    notes: dict[ast.stmt, str] = field(default_factory=dict)
    has_work: bool = False
    """A tensor was made by it, or by a function that it called."""
    has_own_work: bool = False
    reads_values: bool = False
    """Its branches may depend on the data, and so none is left out."""

    @property
    def is_shown(self) -> bool:
        is_closure = bool(set(self.code.co_freevars) - {"__class__"})
        is_wrapper = is_closure and bool(self.code.co_flags & inspect.CO_VARKEYWORDS)
        return self.has_own_work or (self.has_work and not is_wrapper)


class Listing:
    """Of several calls. Values are those of the first."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        """By the path of an input, the first variable that it is assigned to."""
        self._paths: dict[int, str] = {}
        self.functions: dict[CodeType, Function] = {}
        self._stack: list[Function] = []
        self._calls = 0
        self._import: FrameType | None = None

    @contextmanager
    def following(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        self._paths = {id(tensor): path for path, tensor in tensors.items()}
        earlier, self._stack = sys.gettrace(), []
        self._calls += 1
        sys.settrace(self._entered)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def note_work(self) -> None:
        for function in self._stack:
            function.has_work = True
        for function in self._stack[-1:]:
            function.has_own_work = True

    def note_value(self) -> None:
        for function in self._stack[-1:]:
            function.reads_values = function.has_own_work = True

    def text(self) -> str:
        shown = [one for one in self.functions.values() if one.is_shown]
        return "\n\n".join("\n".join(_lines_of(one)) for one in shown if one.tree or _is_def(one))

    def _importing(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
        self._import = None if event == "return" else frame
        return self._importing

    def _entered(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if self._import:
            return None
        if code.co_filename.startswith("<frozen importlib"):  # An import is no part of a call.
            self._import = frame
            return self._importing
        if module.startswith("triton."):
            raise Unfit("it launches Triton kernels already. Give that code to `flopsmith run`")
        if not _is_followed(module, code.co_filename):
            return None
        if code not in self.functions:
            self.functions[code] = Function(code, frame.f_globals, *_parsed(code))
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            self.functions[code].given = _values(frame, [n for n in names if n != "self"])
        function, last = self.functions[code], list[ast.stmt]()
        function.calls += self._calls == 1
        self._stack.append(function)

        def step(frame: FrameType, event: str, returned: Any) -> Callable[..., Any]:
            now = function.statements.get(frame.f_lineno) if event == "line" else None
            if event == "exception" or (now and last == [now]):
                return step
            for done in last:
                if done not in function.notes:
                    is_result = event == "return" and isinstance(done, ast.Return)
                    note = _described(returned) if is_result else _values(frame, _assigned(done))
                    function.notes[done] = note if self._calls == 1 else ""
                    for name in _assigned(done):
                        if path := self._paths.get(id(frame.f_locals.get(name))):
                            self.names.setdefault(path, name)
            last[:] = [now] if now else []
            function.runs.update(last)
            if event == "return":
                self._stack.pop()
            return step

        return step


@cache
def _is_followed(module: str, file: str) -> bool:
    if module.startswith(_LAYERS):
        return module not in (f"{_LAYERS}module", f"{_LAYERS}utils")
    is_installed = bool({"site-packages", "dist-packages"} & set(Path(file).parts))
    is_standard = file.startswith("<") or (file.startswith(_STANDARD_LIBRARY) and not is_installed)
    return not is_standard and module.partition(".")[0] not in ("torch", "flopsmith", "numpy")


def _is_def(function: Function) -> bool:
    return not function.code.co_name.startswith("<") or function.code.co_name == "<lambda>"


def _parsed(code: CodeType) -> tuple[ast.FunctionDef | None, dict[int, ast.stmt]]:
    if code.co_name.startswith("<"):
        return None, {}
    try:
        lines, first = inspect.getsourcelines(code)
        # Dedenting would fail on a string that has a line at the margin.
        is_inner = lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * is_inner + "".join(lines)).body[0]
    except (OSError, SyntaxError):
        return None, {}
    tree = ast.increment_lineno(tree.body[0] if is_inner else tree, first - 1 - is_inner)
    inner = (node for node in ast.walk(tree) if isinstance(node, ast.stmt) and node is not tree)
    spans = ((node, range(node.lineno, (node.end_lineno or 0) + 1)) for node in inner)
    return tree, {line: node for node, span in spans for line in span}


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store) and name.id != "_"]


def _values(frame: FrameType, names: list[str]) -> str:
    local = frame.f_locals
    found = {name: _described(local[name]) for name in names if name in local}
    if len(names) == 1 and frame.f_lineno != frame.f_code.co_firstlineno:
        return "".join(found.values())
    return ", ".join(f"{name}={value}" for name, value in found.items())


def _described(value: Any) -> str:
    """It must not look like a use of the value."""
    kind = type(value)
    if issubclass(kind, Tensor):
        with torch._C.DisableTorchFunction():
            dtype, bracket, rest = describe(value).partition("[")
        return _DTYPES.get(dtype, dtype) + bracket + rest.replace(" with strides ", " strides ")
    if kind in (tuple, list, torch.Size):
        return f"({', '.join(map(_described, value))})"[:_MOST_NOTE_CHARS]
    if kind is dict:
        return f"{{{', '.join(f'{key}: {_described(item)}' for key, item in value.items())}}}"
    if value is None or kind in (bool, int, float, str, torch.dtype, slice):
        return repr(value)[:_MOST_NOTE_CHARS]
    is_code = kind.__name__ in ("function", "builtin_function_or_method")
    return str(value.__name__ if is_code else kind.__name__)


def _lines_of(function: Function) -> Iterator[str]:
    code, tree = function.code, function.tree
    if not isinstance(tree, ast.FunctionDef):
        yield f"# {code.co_qualname} ran too, and its source cannot be shown."
        return
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    yield f"def {code.co_qualname.rpartition('<locals>.')[2]}({ast.unparse(tree.args)}):"
    times = f"Called {function.calls} times; first with " if function.calls > 1 else ""
    if function.given:
        yield f"    # {times}{function.given}"
    for name, value in constants_of(function).items():
        yield f"    # {name} = {_described(value)}"
    yield from _block(function, tree.body)


def constants_of(function: Function) -> dict[str, Any]:
    """The plain globals that it names."""
    held = {name: function.space.get(name) for name in function.code.co_names}
    plain = (bool, int, float, str, tuple, list, dict, torch.dtype)
    return {k: v for k, v in held.items() if type(v) in plain and not k.startswith("__")}


def _block(function: Function, body: list[ast.stmt]) -> list[str]:
    lines = [line for statement in body for line in _statement(function, statement)]
    return [textwrap.indent(line, "    ") for line in lines]


def _statement(function: Function, node: ast.stmt) -> list[str]:
    runs = function.runs
    if not (runs[node] or function.reads_values or isinstance(node, ast.Try)):
        return []
    match node:
        case ast.If(test, body, orelse) if body[0].lineno != node.lineno:
            then, otherwise = _block(function, body), _block(function, orelse)
            if not then and otherwise and function.reads_values:
                return [f"if not ({ast.unparse(test)}):", *otherwise]
            is_always = not (otherwise or function.reads_values) and runs[body[0]] >= runs[node]
            if not then or is_always:
                return [line[4:] for line in then or otherwise]
            return [f"if {ast.unparse(test)}:", *then, *["else:"] * bool(otherwise), *otherwise]
        case ast.For() | ast.While() | ast.With():
            inner = _block(function, node.body)
            return [ast.unparse(node).partition("\n")[0], *inner] if inner else []
        case ast.Try(body, handlers, orelse, finalbody):
            parts = [*body, *(one for handler in handlers for one in handler.body)]
            return [line[4:] for line in _block(function, [*parts, *orelse, *finalbody])]
        case ast.Assert() | ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
            return []
    note = function.notes.get(node)
    return (ast.unparse(node) + (f"  # {note}" if note else "")).splitlines()
