"""Writes a task.py from the recorded calls of the user's code."""

import json
import re
import textwrap
from dataclasses import dataclass, field

from flopsmith.worker.formats.helpers import HELPERS
from flopsmith.worker.formats.shape_lists import spelled
from flopsmith.worker.formats.spelling import SpelledCall
from flopsmith.worker.task import Shape

MAX_FORMS = 8
MAX_TIMED = 4

_IMPORTS = {
    "json.loads": "import json",
    "math.prod": "import math",
    "Path(": "from pathlib import Path",
    "torch": "import torch",
    "tl.dtype": "import triton.language as tl",
}
_DISPATCH = """
def make_inputs(call, **shape):
    return globals()[call](**shape)
"""


@dataclass(eq=False)
class Form:
    """Calls that differ only in their sizes and floats."""

    call: SpelledCall
    calls: list[SpelledCall]
    """`call` and all that it speaks for."""
    name: str = "make_inputs"
    shapes: list[Shape] = field(default_factory=list)
    """The largest first."""

    def shape_of(self, call: SpelledCall) -> Shape:
        return call.shape if self.name == "make_inputs" else {"call": self.name, **call.shape}

    def as_function(self) -> str:
        parameters, body = list(self.call.shape), self.call.text
        if self.call.wrt:
            parameters.append("gradients=False")
            body += f'\n"wrt": {json.dumps(self.call.wrt)} if gradients else [],'
            body += '\n"strided_upstream": gradients == "strided",'
        if self.call.rare_kinds:
            parameters.append("rare=None")
        head = f"def {self.name}({', '.join(parameters)}):"
        return f"\n{head}\n    return {{\n{textwrap.indent(body, ' ' * 8)}\n    }}\n"


def forms_of(calls: list[SpelledCall]) -> list[Form]:
    """Every function's largest call comes before any function's second.

    Of calls that differ only in their tensors' values, the first speaks for all. Calls that launch
    nothing or change nothing, as a warm-up on padding does, come after those that do.
    """
    calls = sorted(calls, key=lambda c: (not c.recorded["launches"], not c.recorded["has_effect"]))
    repeats: dict[tuple[str, str], list[SpelledCall]] = {}
    for call in calls:
        repeats.setdefault((call.layout, repr(call.shape)), []).append(call)
    by_form: dict[str, list[SpelledCall]] = {}
    for first, *others in sorted(repeats.values(), key=lambda alike: -alike[0].elements):
        by_form.setdefault(first.form, []).extend([first, *others])
    ranks: dict[str, int] = {}
    ranked = []
    for alike in by_form.values():
        launching = [call for call in alike if call.recorded["launches"]] or alike
        first = launching[0]
        first.wrt = next((call.wrt for call in alike if call.wrt), [])
        first.rare = {pair for call in alike for pair in call.rare}
        rank = ranks[first.function] = ranks.get(first.function, 0) + 1
        form = Form(first, alike)
        if len(by_form) > 1:
            form.name = f"{re.sub(r'[^0-9A-Za-z]', '_', first.function)}_{rank}"
        form.shapes = [form.shape_of(call) for call in launching]
        ranked.append((rank, form))
    return [form for _, form in sorted(ranked, key=lambda pair: pair[0])]


def used_by(shapes: list[Shape], forms: list[Form]) -> list[Form]:
    names = {shape.get("call", "make_inputs") for shape in shapes}
    return [form for form in forms if form.name in names]


def task_files(
    forms: list[Form], settings: dict[str, object], shapes: dict[str, list[Shape]]
) -> dict[str, str]:
    """`shapes` has BENCH, CHECK and EXAMPLE_CALLS."""
    functions = [form.as_function() for form in forms]
    functions += [_DISPATCH] if forms[0].name != "make_inputs" else []
    functions += [code for sign, code in HELPERS.items() if sign in "".join(functions)]
    fixed = sorted({name for form in used_by(shapes["CHECK"], forms) for name in form.call.fixed})
    settings = {"reference": "original.py", **settings, "DOMAIN": dict.fromkeys(fixed, "fixed")}
    parts = [
        '"""The calls that an example made of original.py, with fresh random data."""\n',
        *(line for sign, line in _IMPORTS.items() if sign in "".join(functions)),
        "",
        *(f"{k} = {v if v is True else json.dumps(v)}" for k, v in settings.items() if v),
        "",
        *(spelled(name, listed) for name, listed in shapes.items() if listed),
        "",
        *functions,
    ]
    values = {key: each for form in forms for key, each in form.call.values.items()}
    return {"task.py": "\n".join(parts)} | ({"values.json": json.dumps(values)} if values else {})
