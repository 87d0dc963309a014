"""Tells a complete new file in a reply from a fragment of one."""

import ast
import re
import textwrap
from typing import NamedTuple, Self

from flopsmith.agents.editing.refusal import FORMAT, EditRefused, NoChange
from flopsmith.pysource.parsing import parse, unbound

_ENTRY_POINTS = {"run", "ModelNew"}
_MAX_FENCES = 20
_DEFINITION = re.compile(r"^(?:(?:def|class) +(\w+)|(\w+) *=)", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import|from) ", re.MULTILINE)
_ELISION = re.compile(r"^[ \t]*(?:# ?)?\.\.\.(?: .*)?$", re.MULTILINE)


class _Original(NamedTuple):
    defined: set[str]
    public: set[str]
    elisions: int

    @classmethod
    def of(cls, source: str) -> Self:
        return cls(_defined(source), _public(source), len(_ELISION.findall(source)))


def find_whole_file(source: str, lines: list[str]) -> str:
    """The last fence that could stand in for `source`. A bare file counts as one."""
    fences = _fences(lines)[-_MAX_FENCES:]
    bare = "\n".join(lines).strip("\n")
    if not fences and _IMPORT.search(bare) and parse(bare):
        fences = [bare]
    if not fences:
        raise NoChange(f"The reply holds no edit. {FORMAT}")
    original = _Original.of(source)
    for code in reversed(fences):
        if _lack(original, code) is None:
            return code
    lack = _lack(original, max(fences, key=len))
    raise NoChange(f"The code in the reply is a fragment, not the whole file: {lack}. {FORMAT}")


def _fences(lines: list[str]) -> list[str]:
    fences: list[str] = []
    opening: str | None = None
    body: list[str] = []
    for line in lines:
        mark = line.strip()
        if opening is None:
            if found := re.fullmatch(r"(`{3,}|~{3,})[^`~]*", mark):
                opening, body = found[1], []
        elif mark.startswith(opening) and not mark.strip(opening[0]):
            fences.append(textwrap.dedent("\n".join(body)).strip("\n"))
            opening = None
        else:
            body.append(line)
    if opening is not None:
        raise EditRefused(
            f"The reply is incomplete: its last code fence is never closed. Nothing was applied. "
            f"{FORMAT}"
        )
    return fences


def _lack(original: _Original, code: str) -> str | None:
    before, after = original.defined, _defined(code)
    if before & _ENTRY_POINTS:
        if not after & _ENTRY_POINTS:
            return f"it does not define `{max(before & _ENTRY_POINTS)}`"
    elif lost := original.public - after:
        return f"it does not define `{min(lost)}`"
    if not _IMPORT.search(code):
        return "it has no imports"
    if len(_ELISION.findall(code)) > original.elisions:
        return "it leaves code out with `...`"
    if (tree := parse(code)) and (dropped := before & unbound(tree)):
        return f"it uses `{min(dropped)}` without defining it"
    return None


def _defined(code: str) -> set[str]:
    # Not from the syntax tree: a whole file with a syntax error deserves the judge's message.
    return {function or constant for function, constant in _DEFINITION.findall(code)}


def _public(code: str) -> set[str]:
    """What other modules may call. Kernels, constants and helpers are the file's own affair."""
    tree = parse(code)
    if tree is None:
        return _defined(code)
    definitions = [each for each in tree.body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    used = {each.id for d in definitions for each in ast.walk(d) if isinstance(each, ast.Name)}
    plain = (d for d in definitions if "jit" not in "".join(map(ast.unparse, d.decorator_list)))
    return {d.name for d in plain if not d.name.startswith(("_", "test"))} - used
