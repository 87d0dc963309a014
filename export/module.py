"""Writes the module: the winner as an op, the original to fall back to, and the record."""

import hashlib
import keyword
import re
from dataclasses import dataclass
from typing import Any

from flopsmith.export import signatures
from flopsmith.export.facts import Facts, Function, NoModule, Operator
from flopsmith.export.linker import Linked, Linker, carried
from flopsmith.export.outcome import Machine
from flopsmith.export.reference import link_reference
from flopsmith.export.rendering import identifier, render
from flopsmith.export.rewriting import (
    with_absolute_imports,
    with_ieee_dots,
    with_launches_through,
)
from flopsmith.export.statements import File, bound_by
from flopsmith.formats.task import TaskSources

SUPPORT = (
    "calls",
    "arguments",
    "machines",
    "launching",
    "shapes",
    "guarding",
    "gradients",
    "operators",
    "dispatching",
    "weights",
)
_ALWAYS = ("dispatch", "traceable", "skippable", "trust_this_machine", "Returned")
_FOR_MODULES = ("functional", "settings_of", "weights_named", "weights_of")
_FIXED_NAMES = ("VERIFIED", "FUNCTIONS", "ORIGINALS", "op")
_REGISTERS_AN_OP = re.compile(r"\b(custom_op|triton_op|library\.Library|library\.define)\(")


@dataclass(frozen=True)
class _Op:
    facts: Operator
    name: str
    function: str
    variable: str


class ModuleWriter:
    def __init__(self, task: TaskSources, winner: str, facts: Facts) -> None:
        """Raises `NoModule`."""
        if facts.no_operator:
            raise NoModule(facts.no_operator)
        self.name, self._facts = identifier(task.name), facts
        public = {each.name.partition(".")[0] for each in facts.functions}
        parameters = {e.name for function in facts.functions for e in function.parameters}
        self._linker = linker = Linker({*public, *parameters, *_FIXED_NAMES}, "import torch")
        wanted = _ALWAYS + _FOR_MODULES * any(each.inits for each in facts.functions)
        self._own = own = linker.add(carried(*SUPPORT, without="VERIFIED"), wanted, "_")
        self._alias = None if facts.is_described else linker.new_name(_not_a_keyword(self.name))
        precise = winner if facts.tf32 else with_ieee_dots(winner)
        self._winner = self._link(precise, public, "_winner", own.names["traceable"])
        self._original = self._link(task.start, public, "_original", own.names["skippable"])
        self._reference = None if facts.is_described else link_reference(linker, task.files)
        # The compiler's caches know an op by its name, so other code must have another.
        code = repr((winner, task.start, task.files, facts.configs))
        self._digest = hashlib.sha256(code.encode()).hexdigest()[:8]
        self._functions = [self._function(each) for each in facts.functions]

    @property
    def ops(self) -> list[str]:
        return [op.name for function in self._functions for op in function["ops"]]

    def source(self, about: list[str], machines: list[Machine], is_traceable: bool) -> str:
        """`about` are the paragraphs of its docstring."""
        names = self._winner.names
        configs = {names.get(name, name): each for name, each in self._facts.configs.items()}
        return render(
            "module",
            about=about,
            imports=self._linker.imports,
            own=self._own,
            machines=[
                each.model_dump(exclude={"by"})
                | {"configs": configs if "export" in each.by else {}}
                for each in machines
            ],
            winner=self._winner.text,
            original=self._original.text,
            reference=self._reference,
            functions=self._functions,
            alias=self._alias,
            is_traceable=is_traceable,
            heeds_autocast=self._facts.is_described,
            input_names=signatures.input_names,
        )

    def _link(self, source: str, public: set[str], suffix: str, wrapper: str) -> Linked:
        defined = bound_by(File.of(source).body)
        stand_in = {"run"} if "run" in defined else {"ModelNew"}
        source = with_absolute_imports(source, self._facts.module)
        wanted = public if public <= defined else public | stand_in
        linked = self._linker.add(source, wanted, suffix, marks_all=suffix == "_original")
        if _REGISTERS_AN_OP.search(linked.text):
            raise NoModule("the code registers an op of its own, which a second copy would replace")
        return Linked(with_launches_through(linked.text, wrapper), linked.names)

    def _function(self, function: Function) -> dict[str, Any]:
        head = function.name.partition(".")[0]
        stem = identifier(head if self._facts.is_described else self.name).lower()
        numbers = [f"_{n}" for n in range(1, len(function.operators) + 1)]
        ops = []
        for operator, number in zip(function.operators, numbers, strict=True):
            base = stem + number * (len(numbers) > 1)
            op, variable = (self._linker.new_name(f"{base}_{e}") for e in ("op", "operator"))
            ops.append(_Op(operator, f"flopsmith::{op}_{self._digest}", op, variable))
        return {
            "facts": function,
            "head": head,
            "variable": self._linker.new_name(f"{stem}_versions"),
            "ops": ops,
            "modes": sorted({bool(init.items[2].value) for init in function.inits}),
            "names": [each.name for each in function.parameters],
            "declaration": signatures.declaration(function),
            "all": signatures.passing_all(function),
            "as_judged": signatures.passing_as_judged(function, head not in self._winner.names),
            "winner": _callable_in(self._winner, function.name),
            "original": _callable_in(self._original, function.name),
        }


def _callable_in(linked: Linked, name: str) -> str:
    if name.partition(".")[0] in linked.names:
        return linked.name_for(name)
    return linked.names.get("run") or f"{linked.names['ModelNew']}()"


def _not_a_keyword(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name
