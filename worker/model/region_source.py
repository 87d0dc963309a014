"""The part of an app's file that a region needs, so that importing it builds no model."""

import ast
import dis
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any

from flopsmith.worker.model.region_interface import literal
from flopsmith.worker.runtime.objects import Unsupported, name_of, take_apart


def globals_named(code: CodeType) -> list[str]:
    steps = dis.get_instructions(code)
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return list(dict.fromkeys([*names, *(name for one in inner for name in globals_named(one))]))


def names_in(skeleton: Any) -> Iterator[str]:
    """The classes and functions that it names, as `module:name`."""
    if isinstance(skeleton, dict):
        yield from (name for key in ("class", "name") if isinstance(name := skeleton.get(key), str))
        skeleton = list(skeleton.values())
    for item in skeleton if isinstance(skeleton, list) else ():
        yield from names_in(item)


def needed_part(app: ModuleType, wanted: Iterable[str]) -> str:
    """The definitions of the `wanted` globals and of what they name. Values are as they are now."""
    source = inspect.getsource(app)
    body, lines, space = ast.parse(source).body, source.splitlines(), vars(app)
    binders: dict[str, list[ast.stmt]] = {}
    for statement in body:
        for name in _bound_by(statement):
            binders.setdefault(name, []).append(statement)
    kept: set[tuple[float, str]] = {
        (one.lineno, ast.unparse(one))
        for one in body
        if isinstance(one, ast.ImportFrom) and one.module == "__future__"
    }
    waiting, seen = list(wanted), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen or name not in space or name.startswith("__"):
            continue
        seen.add(name)
        statements, value = binders.get(name, []), space[name]
        if made := _made_anew(name, value, app.__name__):
            text, named = made
            kept.add((statements[0].lineno if statements else body[0].lineno + 0.5, text))
            waiting += named
            continue
        for statement in statements:
            first = min(
                one.lineno for one in (statement, *getattr(statement, "decorator_list", ()))
            )
            kept.add((first, text := "\n".join(lines[first - 1 : statement.end_lineno])))
            waiting += globals_named(compile(text, app.__name__, "exec", dont_inherit=True))
    return "\n\n".join(text for _, text in sorted(kept)) + "\n"


def _made_anew(name: str, value: Any, app: str) -> tuple[str, list[str]] | None:
    """A statement that runs none of the app's, and the globals that it needs."""
    if source := literal(value):
        return f"{'import torch; ' * ('torch.' in source)}{name} = {source}", []
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}", []
    if callable(value) and hasattr(value, "__qualname__"):
        module, _, inside = (name_of(value) or app).partition(":")
        is_imported = module != app and inside.isidentifier()
        return (f"from {module} import {inside} as {name}", []) if is_imported else None
    with suppress(Unsupported, RecursionError):
        skeleton, tensors = take_apart({name: value})
        own = [one.partition(":") for one in names_in(skeleton)]
        text = (
            f"import region_objects\n{name} = region_objects.rebuild({skeleton!r}, {{}})[{name!r}]"
        )
        return None if tensors else (text, [n.partition(".")[0] for m, _, n in own if m == app])
    return None


def _bound_by(statement: ast.AST) -> Iterator[str]:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            yield name
        case ast.alias(name, asname):
            yield asname or name.partition(".")[0]
        case ast.If(ast.Compare(ast.Name("__name__"))):
            pass
        case _:
            for child in ast.iter_child_nodes(statement):
                yield from _bound_by(child)
