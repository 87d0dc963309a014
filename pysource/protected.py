"""The parts of a user's file that no candidate may change."""

import ast
import re
from collections.abc import Sequence
from itertools import zip_longest

from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.parsing import parse

_MARKER = re.compile(r"^[ \t]*#+[ \t]*EVOLVE-BLOCK-(START|END)\b", re.MULTILINE)
_RULE = re.compile(r"^#{100,}[ \t]*\n", re.MULTILINE)
_TEST = re.compile(r"^(?:def test|result_gold)", re.MULTILINE)


def violation(before: str, after: str, functions: Sequence[str] = ()) -> str | None:
    """What is wrong with changing `before` into `after`. `functions` keep their parameters."""
    if split_tests(after)[1] and not split_tests(before)[1]:
        return "it has tests below a line of `#` that are not the task's: tests cannot be edited"
    if has_protected_regions(before):
        for old, new in zip_longest(_protected_lines(before), _protected_lines(after)):
            if old != new:
                what = f"changes `{old.strip()}`" if old else f"adds `{new.strip()}`"
                return f"it {what[:200]} outside the EVOLVE-BLOCK markers, or moves a marker"
    theirs, ours = _functions(before), _functions(after)
    for name in theirs.keys() & ours.keys():
        if name.startswith("test_") and ast.dump(theirs[name]) != ast.dump(ours[name]):
            return f"it changes `{name}`, and a file's tests cannot be edited"
        is_called = name.partition(".")[0] in {called.partition(".")[0] for called in functions}
        if is_called and not _takes_the_same(theirs[name].args, ours[name].args):
            return f"it changes the signature of `{name}({ast.unparse(theirs[name].args)})`"
    return None


def split_tests(text: str) -> tuple[str, str]:
    """Splits a TritonBench file into kernel and tests, at the last line of `#` above the tests."""
    first_rule = _RULE.search(text)
    if not (test := first_rule and _TEST.search(text, first_rule.end())):
        return text, ""
    at = max(rule.start() for rule in _RULE.finditer(text, 0, test.start()))
    return text[:at], text[at:]


def has_protected_regions(source: str) -> bool:
    return bool(_MARKER.search(source))


def require_paired_markers(source: str, name: str) -> None:
    kinds = _MARKER.findall(source)
    if kinds != ["START", "END"] * (len(kinds) // 2):
        raise UsageError(
            f"The EVOLVE-BLOCK markers in {name} do not pair up. Follow each START by one END."
        )


def _protected_lines(source: str) -> list[str]:
    lines, is_inside = [], False
    for line in source.split("\n"):
        if marker := _MARKER.match(line):
            is_inside = marker[1] == "START"
            lines.append(f"# EVOLVE-BLOCK-{marker[1]}")
        elif line.strip() and not is_inside:
            lines.append(line.rstrip())
    return lines


def _functions(source: str) -> dict[str, ast.FunctionDef]:
    """The file's functions and its classes' `__init__` and `forward`, by qualified name."""
    body = tree.body if (tree := parse(source)) else []
    methods = {
        f"{owner.name}.{member.name}": member
        for owner in body
        if isinstance(owner, ast.ClassDef)
        for member in owner.body
        if isinstance(member, ast.FunctionDef) and member.name in ("__init__", "forward")
    }
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)} | methods


def _takes_the_same(old: ast.arguments, new: ast.arguments) -> bool:
    """Whether every call of `old` means the same to `new`, which may add parameters, last."""
    before, after = ([p.arg for p in side.posonlyargs + side.args] for side in (old, new))
    keeps_stars = bool(new.vararg or not old.vararg) and bool(new.kwarg or not old.kwarg)
    theirs, ours = _defaults(old), _defaults(new)
    return (
        (after if old.vararg else after[: len(before)]) == before
        and keeps_stars
        and all(name in ours and value in (None, ours[name]) for name, value in theirs.items())
        and all(ours[name] is not None for name in ours.keys() - theirs.keys())
    )


def _defaults(arguments: ast.arguments) -> dict[str, str | None]:
    """Each named parameter's default in a comparable form, or None if it is required."""
    positional = reversed(arguments.posonlyargs + arguments.args)
    pairs = [
        *zip_longest(positional, reversed(arguments.defaults)),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {named.arg: _comparable(default) if default else None for named, default in pairs}


def _comparable(default: ast.expr) -> str:
    """Equal for equal defaults, and for all integers: one may be a block size, to be tuned."""
    is_integer = isinstance(default, ast.Constant) and type(default.value) is int
    return "an integer" if is_integer else ast.dump(default)
