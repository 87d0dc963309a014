"""Reads the compiler's output: Triton's first IR, one operation a line, and PTX or AMDGCN."""

import math
import re
from dataclasses import dataclass, field

_VALUE = re.compile(r"%[\w.$#-]+")
_STRING = re.compile(r'"[^"]*"')
_PARAMETER = re.compile(r"(%[\w.$-]+): ([^\s,)]+)")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_TENSOR = re.compile(r"(?:tensor|tensordesc)<((?:\d+x)+)((?:!tt\.ptr<)?\w+)")
_ALIAS = re.compile(r"#loc\d*")
_LOCATION = re.compile(r'loc\("([^"]*)":(\d+):(\d+)')

Location = tuple[int, int]
"""A line and a column in the candidate's file."""


_DIRECTIVE = re.compile(r"\s*\.loc\s+\d+\s+(\d+)\s+(\d+)")
_PTX_ACCESS = re.compile(r"\b(ld|st|atom|red)\.global\S*?(?:\.v(\d))?\.[bfsu]+(\d+)(x2)?\s")
_PTX_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global.*?\],.*?\], (\w+)")
_AMD_ACCESS = re.compile(r"\s*(?:global|buffer|flat)_(load|store|atomic)_(\w+)")
_MATRIX = re.compile(r"\b(v_s?mfma\w+|v_wmma\w+|wgmma\.mma_async|tcgen05\.mma|mma\.sync)")
_DEBUG_SECTION = re.compile(r"(?s)\.section\s+\.debug.*?(?=\.(?:section|text|entry)\s|\Z)")
_REMARK = re.compile(r"(?m)^[ \t]*\.(?:loc|file)\s.*|//.*|(?:^|[ \t]);.*")
_PTX_KINDS = {"ld": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_AMD_BITS = {"byte": 8, "short": 16, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


@dataclass
class BasicBlock:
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
    regions: list[list[BasicBlock]] = field(default_factory=list)
    tensors: list[tuple[tuple[int, ...], str]] = field(default_factory=list)
    """The shape and element type of each tensor type in the text; the result's comes last."""
    location: Location | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[-1][0] if self.tensors else ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def line(self) -> int | None:
        return self.location[0] if self.location else None

    def attribute(self, name: str) -> int | None:
        found = re.search(rf"\b{name} = (-?\d+)", self.text)
        return int(found[1]) if found else None

    def nested(self) -> list["Operation"]:
        """Everything in its regions, at any depth."""
        inner = [op for region in self.regions for block in region for op in block.operations]
        return inner + [deeper for op in inner for deeper in op.nested()]


def parse(ttir: str) -> dict[str, list[BasicBlock]]:
    """The body of each function, by name. The kernel comes first."""
    lines = [line.strip() for line in ttir.splitlines()]
    aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
    top = Operation("top", [], [], "", [[BasicBlock()]])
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
            operation.regions.append([BasicBlock(parameters=parameters)])
            stack.append(operation)
        else:
            operation.location = _resolve(line.rpartition(" loc(")[2], aliases)
            operation.tensors = [
                (tuple(map(int, sizes.split("x")[:-1])), element)
                for sizes, element in _TENSOR.findall(operation.text)
            ]
    functions = [op for op in top.nested() if op.name == "tt.func"]
    functions.sort(key=lambda function: not function.text.startswith(" public"))
    return {symbol(function): function.regions[0] for function in functions}


def symbol(operation: Operation) -> str:
    """The function that an operation defines or calls."""
    return str(re.findall(r'@("[^"]*"|[^(]*)', operation.text)[0])


def values_in(text: str) -> list[str]:
    """The names of the values in `text`, outside quoted strings such as inline assembly."""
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


def _open_block(region: list[BasicBlock], line: str) -> None:
    if not region[-1].operations:
        region.pop()
    region.append(BasicBlock(re.split(r"[(:]", line)[0], dict(_PARAMETER.findall(line))))


def _resolve(location: str, aliases: dict[str, str]) -> Location | None:
    """The innermost location of an inlined call chain that is not in Triton's own library."""
    if found := _LOCATION.match(location):
        return None if "/triton/language/" in found[1] else (int(found[2]), int(found[3]))
    places = (_resolve(aliases.get(alias, ""), aliases) for alias in _ALIAS.findall(location))
    return next(filter(None, places), None)


def access_widths(assembly: str) -> dict[tuple[Location, str], int]:
    """The most bits that one thread moves in one instruction, by source location and kind."""
    widths: dict[tuple[Location, str], int] = {}
    location, inline = (0, 0), False
    for line in assembly.splitlines():
        if line.endswith(" inline asm"):
            # Locations in there count the snippet's own lines, not the source's.
            inline = "begin" in line
        elif not inline and (found := _DIRECTIVE.match(line)):
            location = (int(found[1]), int(found[2]))
        elif access := _access(line):
            kind, bits = access
            widths[location, kind] = max(bits, widths.get((location, kind), 0))
    return widths


def matrix_instruction(assembly: str) -> str | None:
    found = _MATRIX.search(assembly)
    return found[1] if found else None


def can_pipeline(assembly: str) -> bool:
    """Whether loads can run ahead. On NVIDIA that takes async copies, which narrow loads lack."""
    return "amdgcn" in assembly or "cp.async" in assembly


def _access(line: str) -> tuple[str, int] | None:
    if found := _AMD_ACCESS.match(line):
        sizes = [bits for name, bits in _AMD_BITS.items() if name in found[2]]
        sizes += map(int, re.findall(r"^[biu](\d+)", found[2]))
        return found[1], sizes[0] if sizes else 32
    if found := _PTX_ACCESS.search(line):
        return _PTX_KINDS[found[1]], int(found[2] or 1) * int(found[3]) * (2 if found[4] else 1)
    if found := _PTX_ASYNC_COPY.search(line):
        return "load", 8 * int(found[1], 0)
    return None


def instructions(assembly: str) -> str:
    """PTX or AMDGCN without what only points back to the source."""
    code = _DEBUG_SECTION.sub("", assembly)
    return " ".join(_REMARK.sub("", code).split())
