"""Small questions about LibCST nodes, and an edit that keeps a call's layout."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import libcst as cst
from libcst.helpers import get_full_name_for_node

_ARITHMETIC: dict[type[cst.BaseBinaryOp], Callable[[int, int], int]] = {
    cst.Multiply: operator.mul,
    cst.LeftShift: operator.lshift,
    cst.Power: operator.pow,
}
_LARGEST_EXPONENT = 32
_LAYOUT = (cst.BaseParenthesizableWhitespace, cst.TrailingWhitespace, cst.EmptyLine, cst.Comma)
_TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


@lru_cache(maxsize=2**15)
def children(node: cst.CSTNode) -> list[cst.CSTNode]:
    """A node's children, less its layout. Cached, as LibCST rebuilds the node to list them."""
    return [child for child in node.children if not isinstance(child, _LAYOUT)]


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(children(current))


def last_name(node: cst.CSTNode) -> str:
    """`cdiv` for `triton.cdiv`, `cdiv` and a call of either."""
    return (get_full_name_for_node(node) or "").rpartition(".")[2]


def is_call(node: cst.CSTNode, *names: str) -> bool:
    return isinstance(node, cst.Call) and last_name(node) in names


def integer(node: cst.CSTNode) -> int | None:
    """The value of `1024`, `4 * 256`, `1 << 10` or `2**10`."""
    if isinstance(node, cst.Integer):
        return node.evaluated_value
    if not isinstance(node, cst.BinaryOperation) or type(node.operator) not in _ARITHMETIC:
        return None
    left, right = integer(node.left), integer(node.right)
    if left is None or right is None:
        return None
    if right > _LARGEST_EXPONENT and not isinstance(node.operator, cst.Multiply):
        return None
    value = _ARITHMETIC[type(node.operator)](left, right)
    return value if value.bit_length() <= _LARGEST_EXPONENT else None


def flag(node: cst.CSTNode) -> bool | None:
    return {"True": True, "False": False}.get(node.value) if isinstance(node, cst.Name) else None


def literal(node: cst.CSTNode) -> int | None:
    """An integer, or a flag as 0 or 1."""
    return integer(node) if (value := flag(node)) is None else int(value)


def index_of(node: cst.CSTNode) -> cst.BaseExpression | None:
    """`i` in `x[i]`."""
    match node:
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=index))]):
            return index
    return None


def text(node: cst.CSTNode | None) -> str | None:
    """The content of a plain string."""
    return node.raw_value if isinstance(node, cst.SimpleString) else None


def items(node: cst.CSTNode) -> list[cst.BaseExpression]:
    return [item.value for item in node.elements] if isinstance(node, cst.Tuple | cst.List) else []


def assignment(node: cst.CSTNode) -> tuple[cst.Name, cst.BaseExpression] | None:
    """The two sides of `name = value` or `name: T = value`."""
    match node:
        case (
            cst.AnnAssign(target=cst.Name() as name, value=cst.BaseExpression() as value)
            | cst.Assign(targets=[cst.AssignTarget(target=cst.Name() as name)], value=value)
        ):
            return name, value
    return None


def keywords(call: cst.Call) -> dict[str, cst.BaseExpression]:
    return {arg.keyword.value: arg.value for arg in call.args if arg.keyword}


def entries(node: cst.CSTNode) -> dict[str, cst.BaseExpression]:
    """The named values of `{"a": 1}` or `dict(a=1)`."""
    if isinstance(node, cst.Call) and is_call(node, "dict"):
        return keywords(node)
    if not isinstance(node, cst.Dict):
        return {}
    pairs = [item for item in node.elements if isinstance(item, cst.DictElement)]
    return {key: pair.value for pair in pairs if (key := text(pair.key))}


def parameters(function: cst.FunctionDef) -> list[cst.Param]:
    signature = function.params
    return [*signature.posonly_params, *signature.params, *signature.kwonly_params]


def bind(call: cst.Call, names: list[str]) -> dict[str, cst.BaseExpression]:
    """Arguments by parameter name. Those after a `*` are counted from the end."""
    named = keywords(call)
    open_names = [name for name in names if name not in named]
    positional = [arg for arg in call.args if not arg.keyword and arg.star != "**"]
    stars = [place for place, arg in enumerate(positional) if arg.star]
    head = positional[: stars[0]] if stars else positional
    tail = positional[stars[-1] + 1 :] if stars else []
    pairs = [*zip(open_names, head, strict=False), *zip(open_names[::-1], tail[::-1], strict=False)]
    return {name: arg.value for name, arg in pairs} | named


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
