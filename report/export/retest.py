"""Writes the pytest file that checks and times the module without flopsmith."""

import ast
import re

from flopsmith.judge.task_sources import TaskSources
from flopsmith.report.export.facts import Facts, Shapes
from flopsmith.report.export.linker import Linker, carried
from flopsmith.report.export.rendering import render
from flopsmith.report.export.statements import File, reached

_IMPORTS = "import importlib.util\nimport sys\nfrom pathlib import Path\nimport pytest\n"

Place = tuple[Shapes, int]


def places_of(facts: Facts) -> list[Place]:
    found = ((call.shapes, call.index) for each in facts.operators for call in each.calls)
    return sorted(found, key=lambda place: (place[0] == "BENCH", place[1]))


def samples_of(facts: Facts) -> list[Place]:
    """For each op a small call, but not the first, which tends to have sizes of one."""
    small = (
        [e for e in each.calls if e.shapes == "CHECK"] or each.calls for each in facts.operators
    )
    return [(calls[:2][-1].shapes, calls[:2][-1].index) for calls in small]


def pytest_file(name: str, task: TaskSources, winner: str, facts: Facts, is_faster: bool) -> str:
    linker = Linker([], _IMPORTS)
    checks = linker.add(carried("cases", "checks", "timing"), ["Checks", "race"], "_")
    return render(
        "test",
        name=name,
        imports=linker.imports.replace("import torch\n", ""),
        checks=checks.text,
        places=places_of(facts),
        samples=samples_of(facts),
        is_faster=is_faster,
        gpu_only=_why_gpu_only(task, winner, facts),
    )


def _why_gpu_only(task: TaskSources, winner: str, facts: Facts) -> str | None:
    """The export mends the interpreter and stands in for the GPU, and this file does neither."""
    names = {
        "run",
        "ModelNew",
        "reference",
        "make_inputs",
        *(e.split(".")[0] for e in facts.called),
    }
    code = "\n".join(
        ast.unparse(each.tree)
        for source in (task.start, winner, task.files["task.py"])
        for each in reached(File.of(source).body, names)
    )
    if re.search(r"cuda(?!\.is_available)|\bdriver\b|libdevice", code):
        return "the code asks for a GPU"
    if any("bfloat16" in call.arguments.code for each in facts.operators for call in each.calls):
        return "Triton's interpreter is wrong for bfloat16"
    return None
