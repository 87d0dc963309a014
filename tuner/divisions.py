"""The host code that counts blocks, such as `triton.cdiv(n, 1024)` in a grid.

It has to follow a block size, also where it repeats that size as a bare number.
"""

from dataclasses import dataclass

import libcst as cst

from flopsmith.pysource import syntax
from flopsmith.tuner.code import Code
from flopsmith.tuner.edits import Number
from flopsmith.tuner.launches import LaunchSite


@dataclass(frozen=True)
class Division:
    length: cst.CSTNode
    divisor: cst.CSTNode
    axis: int | None
    """Of the grid; None in an argument."""
    counts: bool
    """False for a remainder."""


def find_divisions(code: Code, site: LaunchSite) -> list[Division]:
    arguments = [(None, value) for values in site.passed.values() for value in values]
    found: dict[cst.CSTNode, Division] = {}
    for axis, expression in [*site.axes, *arguments]:
        for node in code.inputs(expression):
            match node:
                case cst.Call(args=[length, divisor]) if "div" in syntax.last_name(node):
                    found.setdefault(node, Division(length.value, divisor.value, axis, True))
                case cst.BinaryOperation(operator=cst.FloorDivide() | cst.Divide() | cst.Modulo()):
                    counts = not isinstance(node.operator, cst.Modulo)
                    found.setdefault(node, Division(node.left, node.right, axis, counts))
    return list(found.values())


def divides_by(code: Code, division: Division, name: str, origin: cst.CSTNode) -> bool:
    """Whether the divisor is computed from the value itself, or reads it as `meta[name]`."""
    nodes = code.inputs(division.divisor)
    return origin in nodes or any(syntax.text(syntax.index_of(node)) == name for node in nodes)


def repeats(code: Code, division: Division, value: int) -> list[Number]:
    """The numbers in a division that spell out `value`, if its divisor does."""
    divisors = [node for node in code.values(division.divisor) if syntax.integer(node) == value]
    rounding = [
        Number(node, offset)
        for node in code.values(*_added_terms(division.length))
        for offset in (0, -1)
        if divisors and syntax.integer(node) == value + offset
    ]
    return [*map(Number, divisors), *rounding]


def likeliest(code: Code, site: LaunchSite, division: Division, names: list[str]) -> list[str]:
    """Which of the names, all of the divisor's value, it stands for. Several, if it can't tell."""
    operands = code.inputs(division.length)
    lengths = [
        length
        for length, values in site.passed.items()
        if any(value.deep_equals(node) for value in values for node in _terms(division.length))
        or any(value in operands for value in code.values(*values))
    ]
    spanning = [n for n in names if any((n, length) in site.usage.spans for length in lengths)]
    if division.axis is None:
        return spanning
    on_axis = [name for name in names if division.axis in site.usage.axes(name)]
    return [name for name in on_axis if name in spanning] or on_axis


def _added_terms(node: cst.CSTNode) -> list[cst.CSTNode]:
    match node:
        case cst.BinaryOperation(operator=cst.Add()):
            return [*_added_terms(node.left), *_added_terms(node.right)]
        case cst.BinaryOperation(operator=cst.Subtract()):
            return _added_terms(node.left)
    return [node]


def _terms(length: cst.CSTNode) -> list[cst.CSTNode]:
    return [term for term in _added_terms(length) if syntax.integer(term) is None]
