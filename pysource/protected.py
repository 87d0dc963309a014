"""The parts of a user's file that no candidate may change."""

import ast
import re
from collections.abc import Sequence
from itertools import zip_longest

from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.parsing import parse_python

_MARKER = re.compile(r"^[ \t]*#+[ \t]*EVOLVE-BLOCK-(START|END)\b", re.MULTILINE)
_RULE = re.compile(r"^#{100,}[ \t]*\n", re.MULTILINE)
_TEST = re.compile(r"^(?:def test|result_gold)", re.MULTILINE)


def violation(before: str, after: str, functions: Sequence[str] = ()) -> str | None:
    """What is wrong with changing `before` into `after`. `functions` keep their parameters."""
    if split_tests(after)[1] and not split_tests(before)[1]:
        return "it has tests below a line of `#` that are not the task's: tests cannot be edited"
    if has_protected_regions(before):
        for old, new in zip_longest(_outside_fences(before), _outside_fences(after)):
            if old != new:
                what = f"changes `{old.strip()}`" if old else f"adds `{new.strip()}`"
                return f"it {what[:200]} outside the EVOLVE-BLOCK markers, or moves a marker"
    theirs, ours = _functions(before), _functions(after)
    for name in theirs.keys() & ours.keys():
        if name.startswith("test_") and ast.dump(theirs[name]) != ast.dump(ours[name]):
            return f"it changes `{name}`, and a file's tests cannot be edited"
        is_called = name.partition(".")[0] in {each.partition(".")[0] for each in functions}
        if is_called and not _takes_the_same(theirs[name].args, ours[name].args):
            return f"it changes the signature of `{name}({ast.unparse(theirs[name].args)})`"
    return None


def split_tests(text: str) -> tuple[str, str]:
    """Of a TritonBench file: the kernel, and the rest from the last line of `#` above its tests."""
    first_rule = _RULE.search(text)
    if not (test := first_rule and _TEST.search(text, first_rule.end())):
        return text, ""
    at = max(each.start() for each in _RULE.finditer(text, 0, test.start()))
    return text[:at], text[at:]


def has_protected_regions(source: str) -> bool:
    return bool(_MARKER.search(source))


def require_paired_markers(source: str, name: str) -> None:
    kinds = _MARKER.findall(source)
    if kinds != ["START", "END"] * (len(kinds) // 2):
        raise UsageError(
            f"The EVOLVE-BLOCK markers in {name} do not pair up. Follow each START by one END."
        )


def _outside_fences(source: str) -> list[str]:
    lines, is_inside = [], False
    for line in source.split("\n"):
        if marker := _MARKER.match(line):
            is_inside = marker[1] == "START"
            lines.append(f"# EVOLVE-BLOCK-{marker[1]}")
        elif line.strip() and not is_inside:
            lines.append(line.rstrip())
    return lines


def _functions(source: str) -> dict[str, ast.FunctionDef]:
    try:
        body = parse_python(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    methods = {
        f"{owner.name}.{each.name}": each
        for owner in body
        if isinstance(owner, ast.ClassDef)
        for each in owner.body
        if isinstance(each, ast.FunctionDef) and each.name in ("__init__", "forward")
    }
    return {each.name: each for each in body if isinstance(each, ast.FunctionDef)} | methods


def _takes_the_same(old: ast.arguments, new: ast.arguments) -> bool:
    """Every call of `old` must mean the same to `new`, which may have more parameters, last."""
    before, after = ([p.arg for p in each.posonlyargs + each.args] for each in (old, new))
    keeps_stars = bool(new.vararg or not old.vararg) and bool(new.kwarg or not old.kwarg)
    theirs, ours = _defaults(old), _defaults(new)
    return (
        (after if old.vararg else after[: len(before)]) == before
        and keeps_stars
        and all(name in ours and value in (None, ours[name]) for name, value in theirs.items())
        and all(ours[name] is not None for name in ours.keys() - theirs.keys())
    )


def _defaults(arguments: ast.arguments) -> dict[str, str | None]:
    """For every named parameter. None if it is required."""
    positional = reversed(arguments.posonlyargs + arguments.args)
    pairs = [
        *zip_longest(positional, reversed(arguments.defaults)),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {each.arg: _meaning(default) if default else None for each, default in pairs}


def _meaning(default: ast.expr) -> str:
    """An integer may be a block size, which is there to be tuned."""
    is_integer = isinstance(default, ast.Constant) and type(default.value) is int
    return "an integer" if is_integer else ast.dump(default)
