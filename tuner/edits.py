"""The places in a file where a knob's value is written, and the edits that change them."""

from collections.abc import Mapping
from dataclasses import dataclass

import libcst as cst

from flopsmith.pysource import syntax
from flopsmith.tuner.proposals import CONFIG_DEFAULTS

_TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


@dataclass(frozen=True)
class Number:
    """An expression that gives way to the value."""

    node: cst.CSTNode
    offset: int = 0
    """-1 for the 1023 in `(n + 1023) // 1024`."""


@dataclass(frozen=True)
class Cap:
    """A computed size, which becomes `min(size, value)`."""

    node: cst.CSTNode


@dataclass(frozen=True)
class Keyword:
    """An argument that a call does not have yet."""

    node: cst.Call
    name: str


Place = Number | Cap | Keyword


def write(module: cst.Module, values: Mapping[Place, int]) -> str:
    return module.visit(_Writer(values)).code


def add_keywords(call: cst.Call, values: Mapping[str, object]) -> cst.Call:
    """Appends arguments in the call's own layout: on its one line, or one to a line."""
    args = list(call.args)
    breaks = [
        space
        for space in (call.whitespace_before_args, *(_space_after(arg) for arg in args[:-1]))
        if isinstance(space, cst.ParenthesizedWhitespace)
    ]
    for name, value in values.items():
        new = cst.Arg(cst.parse_expression(repr(value)), cst.Name(name), _TIGHT_EQUAL)
        if args:
            new = _append_after(args, new, breaks[-1] if breaks else None)
        args.append(new)
    return call.with_changes(args=args)


def _space_after(arg: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    return (
        arg.comma.whitespace_after if isinstance(arg.comma, cst.Comma) else arg.whitespace_after_arg
    )


def _append_after(
    args: list[cst.Arg], new: cst.Arg, line_break: cst.ParenthesizedWhitespace | None
) -> cst.Arg:
    """Hands the last argument's ending to `new`. A comment stays on the line it was on."""
    last, ending = args[-1], _space_after(args[-1])
    gap: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if line_break and isinstance(ending, cst.ParenthesizedWhitespace):
        bare = cst.TrailingWhitespace(newline=ending.first_line.newline)
        gap = line_break.with_changes(first_line=ending.first_line, empty_lines=[])
        ending = ending.with_changes(first_line=bare)
    args[-1] = last.with_changes(
        comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")
    )
    if isinstance(last.comma, cst.Comma):
        return new.with_changes(comma=cst.Comma(whitespace_after=ending))
    return new.with_changes(whitespace_after_arg=ending)


def _set_option(call: cst.Call, name: str, value: int) -> cst.Call:
    # `triton.Config` takes only a few options as keywords, and the others among its constants.
    if not syntax.is_call(call, "Config") or name in CONFIG_DEFAULTS:
        return add_keywords(call, {name: value})
    table = cst.ensure_type(call.args[0].value, cst.Dict)
    entry = cst.DictElement(cst.SimpleString(f'"{name}"'), cst.Integer(str(value)))
    return call.with_deep_changes(table, elements=[*table.elements, entry])


class _Writer(cst.CSTTransformer):
    def __init__(self, values: Mapping[Place, int]) -> None:
        self._edits: dict[cst.CSTNode, list[tuple[Place, int]]] = {}
        for place, value in values.items():
            self._edits.setdefault(place.node, []).append((place, value))

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        node: cst.CSTNode = updated_node
        for place, value in self._edits.get(original_node, []):
            match place:
                case Number() if syntax.flag(original_node) is not None:
                    node = cst.Name(str(bool(value)))
                case Number(offset=offset):
                    node = cst.Integer(str(value + offset))
                case Cap():
                    size = cst.ensure_type(node, cst.Call)
                    limit = cst.Integer(str(value))
                    node = cst.Call(cst.Name("min"), [cst.Arg(size), cst.Arg(limit)])
                case Keyword(name=name):
                    node = _set_option(cst.ensure_type(node, cst.Call), name, value)
        return node  # type: ignore[return-value]  # An expression may change its type.
