"""Writes a task.py from the recorded calls of the user's code."""

import json
import re
import textwrap
from dataclasses import dataclass, field

from flopsmith.worker.formats.helpers import HELPERS
from flopsmith.worker.formats.shape_lists import spelled
from flopsmith.worker.formats.spelling import SpelledCall
from flopsmith.worker.task import Shape
from flopsmith.worker.wire import Message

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


@dataclass
class Form:
    """Calls that differ only in their sizes and floats."""

    call: SpelledCall
    name: str = "make_inputs"
    shapes: list[Shape] = field(default_factory=list)
    """The largest first."""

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


def forms_of(calls: list[Message]) -> list[Form]:
    """Every function's largest call comes before any function's second."""
    by_form: dict[str, list[SpelledCall]] = {}
    for call in sorted(map(SpelledCall, calls), key=lambda each: -each.elements):
        by_form.setdefault(call.form, []).append(call)
    ranks: dict[str, int] = {}
    ranked = []
    for alike in by_form.values():
        first = alike[0]
        first.wrt = next((each.wrt for each in alike if each.wrt), [])
        first.rare = {pair for each in alike for pair in each.rare}
        rank = ranks[first.function] = ranks.get(first.function, 0) + 1
        form = Form(first, shapes=[each.shape for each in alike])
        if len(by_form) > 1:
            form.name = f"{re.sub(r'[^0-9A-Za-z]', '_', first.function)}_{rank}"
            form.shapes = [{"call": form.name, **shape} for shape in form.shapes]
        ranked.append((rank, form))
    return [form for _, form in sorted(ranked, key=lambda pair: pair[0])]


def task_files(
    forms: list[Form], settings: dict[str, object], bench: list[Shape], check: list[Shape]
) -> dict[str, str]:
    functions = [form.as_function() for form in forms]
    functions += [_DISPATCH] if forms[0].name != "make_inputs" else []
    functions += [code for sign, code in HELPERS.items() if sign in "".join(functions)]
    fixed = sorted({name for form in forms for name in form.call.fixed})
    settings = {"reference": "original.py", **settings, "DOMAIN": dict.fromkeys(fixed, "fixed")}
    parts = [
        '"""The calls that an example made of original.py, with fresh random data."""\n',
        *(line for sign, line in _IMPORTS.items() if sign in "".join(functions)),
        "",
        *(f"{k} = {v if v is True else json.dumps(v)}" for k, v in settings.items() if v),
        "",
        spelled("BENCH", bench),
        spelled("CHECK", check),
        "",
        *functions,
    ]
    values = {key: each for form in forms for key, each in form.call.values.items()}
    return {"task.py": "\n".join(parts)} | ({"values.json": json.dumps(values)} if values else {})
