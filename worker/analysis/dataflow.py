"""Carries marks from each value of a compiled kernel to the values that are made of it."""

import re
from collections.abc import Callable, Sequence

from flopsmith.worker.analysis.ir import BasicBlock, Operation

Marks = frozenset[str]
Rule = Callable[[Operation, list[Marks]], Marks]
"""The marks of an operation's results, given those of its operands. It may see one repeatedly."""

NONE: Marks = frozenset()
LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_STORED_AT = {"tt.store": 1, "tt.atomic_rmw": 1, "tt.descriptor_store": -1}
_ELEMENT = re.compile(r"(?:(?<=\dx)|(?<![\w%#.]))(bf16|f8E\w+|f\d\d|i\d+)\b")
_CARRIED = re.compile(r"(%[\w.$#-]+) = (%[\w.$#-]+)")
_TURNS = 3
"""Of a loop: enough for a mark to reach a carried value, and what is made of that."""


def element_types(operation: Operation) -> list[str]:
    """Such as `f16` or `i8`. The result's comes last, and for a store the value's."""
    text = re.sub(r'"[^"]*"', "", operation.text).rpartition(" loc(")[0] or operation.text
    return _ELEMENT.findall(text) or [""]


def stored(operation: Operation, operands: list[Marks]) -> Marks | None:
    """The marks of what an operation writes to memory. None if it writes nothing."""
    return operands[_STORED_AT[operation.name]] if operation.name in _STORED_AT else None


def follow(kernel: list[BasicBlock], rule: Rule) -> None:
    """Applies `rule` to every operation that computes, loads or stores."""
    _Walk(rule).region(kernel)


class _Walk:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._marks: dict[str, Marks] = {}

    def region(self, blocks: list[BasicBlock]) -> list[Marks]:
        """The marks of what it yields."""
        yielded: list[Marks] = []
        for operation in (operation for block in blocks for operation in block.operations):
            operands = self._of(operation.operands)
            if operation.name in ("scf.yield", "scf.condition"):
                yielded = operands[operation.name == "scf.condition" :]
            else:
                self._bind(operation.results, self._results(operation, operands))
        return yielded

    def _results(self, operation: Operation, operands: list[Marks]) -> list[Marks]:
        if operation.name in ("scf.for", "scf.while"):
            return self._loop(operation)
        if operation.name == "scf.if":
            branches = [self.region(blocks) for blocks in operation.regions]
            return [NONE.union(*marks) for marks in zip(*branches, strict=False)]
        if operation.name in ("tt.reduce", "tt.scan"):  # An argmax's index owes nothing to a float.
            return [self._rule(operation, [marks]) for marks in operands]
        # Of a choice, only the values count.
        values = operands[1:] if operation.name == "arith.select" else operands
        is_comparison = operation.name in ("arith.cmpf", "arith.cmpi")
        return [NONE if is_comparison else self._rule(operation, values)] * len(operation.results)

    def _loop(self, operation: Operation) -> list[Marks]:
        pairs = _CARRIED.findall(operation.text)[operation.name == "scf.for" :]
        names, carried = [name for name, _ in pairs], self._of([first for _, first in pairs])
        results = carried
        for _ in range(_TURNS):
            self._bind(names, carried)
            results = yielded = self.region(operation.regions[0])
            for body in operation.regions[1:]:
                self._bind(list(body[0].parameters), yielded)
                yielded = self.region(body)
            carried = [before | after for before, after in zip(carried, yielded, strict=False)]
        return results

    def _of(self, names: Sequence[str]) -> list[Marks]:
        return [self._marks.get(name, NONE) for name in names]

    def _bind(self, names: Sequence[str], marks: Sequence[Marks]) -> None:
        self._marks.update(zip(names, marks, strict=False))
