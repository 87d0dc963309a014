"""Reads Triton's first IR, as it is printed: one operation a line."""

import math
import re
from dataclasses import dataclass, field

_VALUE = re.compile(r"%[\w.$#-]+")
_STRING = re.compile(r'"[^"]*"')
_PARAMETER = re.compile(r"(%[\w.$-]+): ([^\s,)]+)")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_TENSOR = re.compile(r"(?:tensor|tensordesc)<((?:\d+x)+)((?:!tt\.ptr<)?\w+)")
_ALIAS = re.compile(r"#loc\d*")
_PLACE = re.compile(r'loc\("([^"]*)":(\d+):(\d+)')

Place = tuple[int, int]
"""A line and a column in the candidate's file."""


@dataclass
class Block:
    label: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    """Types by name."""
    operations: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """All that follows the name, without the bodies of its regions."""
    regions: list[list[Block]] = field(default_factory=list)
    tensors: list[tuple[tuple[int, ...], str]] = field(default_factory=list)
    """The shape and element type of each tensor type in the text; the result's comes last."""
    place: Place | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[-1][0] if self.tensors else ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def line(self) -> int | None:
        return self.place[0] if self.place else None

    def attribute(self, name: str) -> int | None:
        found = re.search(rf"\b{name} = (-?\d+)", self.text)
        return int(found[1]) if found else None

    def nested(self) -> list["Operation"]:
        """Everything in its regions, at any depth."""
        inner = [each for region in self.regions for block in region for each in block.operations]
        return inner + [deeper for each in inner for deeper in each.nested()]


def parse(ttir: str) -> dict[str, list[Block]]:
    """The body of each function, by name. The kernel comes first."""
    lines = [line.strip() for line in ttir.splitlines()]
    aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
    top = Operation("top", [], [], "", [[Block()]])
    stack = [top]
    for line in lines:
        if not line or line.startswith("#"):
            continue
        if line.startswith("^"):
            _open_block(stack[-1].regions[-1], line)
            continue
        if line.startswith("}"):
            operation = stack.pop()
            operation.text += line
        else:
            operation = _read_operation(line)
            stack[-1].regions[-1][-1].operations.append(operation)
        if line.endswith("{"):
            parameters = dict(_PARAMETER.findall(line)) if operation.name == "tt.func" else {}
            operation.regions.append([Block(parameters=parameters)])
            stack.append(operation)
        else:
            operation.place = _resolve(line.rpartition(" loc(")[2], aliases)
            operation.tensors = [
                (tuple(map(int, sizes.split("x")[:-1])), element)
                for sizes, element in _TENSOR.findall(operation.text)
            ]
    functions = [each for each in top.nested() if each.name == "tt.func"]
    functions.sort(key=lambda each: not each.text.startswith(" public"))
    return {symbol(each): each.regions[0] for each in functions}


def symbol(operation: Operation) -> str:
    """The function that an operation defines or calls."""
    return str(re.findall(r'@("[^"]*"|[^(]*)', operation.text)[0])


def values_in(text: str) -> list[str]:
    """A quoted string, such as inline assembly, names none."""
    return _VALUE.findall(_STRING.sub("", text))


def type_bytes(element: str) -> int:
    """The size in memory of a type such as `f16`, `f8E4M3FN` or `i1`."""
    bits = re.match(r"[a-z]+(\d+)", element)
    return max(int(bits[1]) // 8, 1) if bits else 8


def _read_operation(line: str) -> Operation:
    targets, name, text = _OPERATION.findall(line)[0]
    results = []
    for target in filter(None, targets.split(", ")):
        base, _, count = target.partition(":")
        results += [f"{base}#{i}" for i in range(int(count))] if count else [base]
    return Operation(name, results, values_in(text), text)


def _open_block(region: list[Block], line: str) -> None:
    if not region[-1].operations:
        region.pop()
    region.append(Block(re.split(r"[(:]", line)[0], dict(_PARAMETER.findall(line))))


def _resolve(location: str, aliases: dict[str, str]) -> Place | None:
    """The innermost place of an inlined call chain that is not in Triton's own library."""
    if found := _PLACE.match(location):
        return None if "/triton/language/" in found[1] else (int(found[2]), int(found[3]))
    places = (_resolve(aliases.get(alias, ""), aliases) for alias in _ALIAS.findall(location))
    return next(filter(None, places), None)
