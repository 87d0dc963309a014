"""Finds the integers that a compiled kernel makes by rounding floats."""

import re

from flopsmith.worker.analysis.dataflow import LOADS, NONE, Marks, element_types, follow, stored
from flopsmith.worker.analysis.ir import BasicBlock, Operation, type_bytes
from flopsmith.worker.runtime.rounding import RoundingMode

_ROUNDS = re.compile(r"rint|round|nearbyint|_rn\b|\.rni")
_NEAREST, _TRUNCATED = frozenset({"nearest"}), frozenset({"truncated"})


def rounded_stores(kernel: list[BasicBlock]) -> dict[int, RoundingMode]:
    """By the integers' size in bytes. A float's mark says how a cast would round it."""
    found: dict[int, RoundingMode] = {}

    def rule(operation: Operation, operands: list[Marks]) -> Marks:
        name, element, marks = operation.name, element_types(operation)[-1], NONE.union(*operands)
        if (written := stored(operation, operands)) is not None:
            if written and element.startswith("i"):
                found[type_bytes(element)] = "nearest" if "nearest" in written else "truncated"
            return NONE
        if name in LOADS:
            return NONE if element.startswith("i") else _TRUNCATED
        if name in ("arith.mulf", "arith.divf", "tt.precise_divf"):
            return _TRUNCATED
        # The bits of fp8 are codes. Those of a wider float are a key or a hash.
        if name == "tt.histogram" or (name.endswith(".bitcast") and type_bytes(element) > 1):
            return NONE
        is_call = name in ("tt.extern_elementwise", "tt.elementwise_inline_asm")
        shifts = name in ("arith.addf", "arith.subf", "math.fma")
        return (
            _NEAREST
            if marks and (shifts or (is_call and _ROUNDS.search(operation.text)))
            else marks
        )

    follow(kernel, rule)
    return found
