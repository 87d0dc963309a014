"""Writes the pytest file that checks and times the module without flopsmith."""

import ast
import re

from flopsmith.export.facts import Facts, Shapes
from flopsmith.export.linker import Linker, carried
from flopsmith.export.rendering import render
from flopsmith.export.statements import File, reached
from flopsmith.formats.task import TaskSources

_IMPORTS = "import contextlib, importlib.util, sys, pytest\nfrom pathlib import Path\n"
SUPPORT = (
    *("failures", "tensors", "no_gpu", "calls", "compare", "expected"),
    *("cases", "checks", "timing", "surrounding"),
)

Place = tuple[Shapes, int]


def places_of(facts: Facts) -> list[Place]:
    found = ((call.shapes, call.index) for each in facts.operators for call in each.calls)
    return sorted(found, key=lambda place: (place[0] == "BENCH", place[1]))


def samples_of(facts: Facts) -> list[Place]:
    """For each op a small, ordinary call, but not the first, which tends to have sizes of one."""
    small = (
        [e for e in each.calls if e.shapes == "CHECK" and not e.is_rare] or each.calls
        for each in facts.operators
    )
    return [(calls[:2][-1].shapes, calls[:2][-1].index) for calls in small]


def pytest_file(name: str, task: TaskSources, winner: str, facts: Facts, is_faster: bool) -> str:
    code = _code_that_runs(task, winner, facts)
    gpu_only = _why_gpu_only(code, facts)
    redirects = "cuda" in code and not gpu_only
    linker = Linker([], _IMPORTS)
    support = carried(*SUPPORT)
    checks = linker.add(support, ["Checks", "race", *["surround", "Redirect"] * redirects], "_")
    return render(
        "test",
        name=name,
        imports=linker.imports.replace("import torch\n", ""),
        checks=checks.text,
        places=places_of(facts),
        samples=samples_of(facts),
        with_gradients=list(dict.fromkeys([*samples_of(facts), *_judged_with_gradients(facts)])),
        is_faster=is_faster,
        gpu_only=gpu_only,
        redirects=redirects,
    )


def _judged_with_gradients(facts: Facts) -> list[Place]:
    calls = (call for operator in facts.operators for call in operator.calls)
    return [(call.shapes, call.index) for call in calls if call.has_gradients]


def _code_that_runs(task: TaskSources, winner: str, facts: Facts) -> str:
    names = {"ModelNew", "reference", "make_inputs", *(each.split(".")[0] for each in facts.called)}
    sources = [task.start, winner, *(v for k, v in task.files.items() if k.endswith(".py"))]
    return "\n".join(
        ast.unparse(each.tree)
        for source in sources
        for each in reached(File.of(source).body, names)
    )


def _why_gpu_only(code: str, facts: Facts) -> str | None:
    """The export mends the interpreter and stands in for the driver, and this file does neither."""
    if re.search(r"torch\.cuda\.(?!is_available)|\bdriver\b|libdevice|\.warmup\(", code):
        return "the code needs a GPU's driver or library"
    if any("bfloat16" in call.arguments.code for each in facts.operators for call in each.calls):
        return "Triton's interpreter is wrong for bfloat16"
    return None
