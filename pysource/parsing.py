"""Parses Python on any thread, and answers small questions about its text and its `ast`."""

import ast
import threading
import warnings

_ONE_AT_A_TIME = threading.Lock()
"""Some releases of Python 3.11 and 3.12 raise `SystemError` if two threads parse at once."""


def parse_python(source: str | bytes) -> ast.Module:
    """`ast.parse` for code that runs on several threads, without warnings about its input."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return ast.parse(source)


def parse(source: str) -> ast.Module | None:
    """A whole file's tree, or None if it is not Python: reporting that is the judge's job."""
    try:
        return parse_python(source.encode())  # The very bytes that a runner compiles.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def line_of(source: str, number: int | None) -> str | None:
    """That line, stripped and cut short for quoting, or None if there is no such line."""
    lines = source.split("\n")
    return lines[number - 1].strip()[:200] if number and 0 < number <= len(lines) else None


def is_native(source: str) -> bool:
    """Whether the file looks like CUDA or HIP code. A verdict goes by what is really built."""
    return "cpp_extension" in source or "load_inline" in source


def is_kernel(node: ast.AST) -> bool:
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return any("jit" in name_of(decorator) for decorator in decorators)


def name_of(node: ast.expr) -> str:
    """`cdiv` for `triton.cdiv`, `cdiv` and a call of either."""
    match node:
        case ast.Call(func=function):
            return name_of(function)
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return ""


def bound_by(alias: ast.alias) -> str:
    """The name that an import binds."""
    return alias.asname or alias.name.partition(".")[0]


def unbound(tree: ast.Module) -> set[str]:
    """The names that the module reads and binds in no scope, builtins included."""
    used: set[str] = set()
    bound: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                used.add(name)
            case ast.Name(id=name) | ast.arg(arg=name):
                bound.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                bound.add(name)
            case ast.alias():
                bound.add(bound_by(node))
    return used - bound
