"""`ast.parse` for code that runs on several threads."""

import ast
import threading
import warnings


def parse(source: str) -> ast.Module | None:
    """None for text that is not Python: reporting that is the judge's job."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return parse_python(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def line_of(source: str, number: int | None) -> str | None:
    lines = source.split("\n")
    return lines[number - 1].strip()[:200] if number and 0 < number <= len(lines) else None


def bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def unbound(tree: ast.Module) -> set[str]:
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


_ONE_AT_A_TIME = threading.Lock()


def parse_python(source: str) -> ast.Module:
    """Some releases of Python 3.11 and 3.12 raise `SystemError` if two threads parse at once."""
    with _ONE_AT_A_TIME:
        return ast.parse(source)
