"""Runs the test file's checks on the exported module, before anything is written."""

import textwrap
from collections.abc import Callable

from flopsmith.protocol.codec import Message
from flopsmith.worker.export.carried.cases import WrongNumbers
from flopsmith.worker.export.carried.checks import Checks
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.modules import summary

Place = tuple[str, int]
"""Of a shape in the task, such as `("CHECK", 0)`."""
_AT_SAMPLES = ("opcheck", "compiles", "gradients", "fallback")


def verify(stage: Stage, source: str, places: list[Place], samples: list[Place]) -> list[Message]:
    """Values are checked at all `places`, and the rest at `samples`, one for each op.

    Gradients are also checked wherever the judge checked them.
    """
    module = stage.load_exported(source)
    findings, sampled = [], []
    for place in places:
        shape = getattr(stage.task, place[0])[place[1]]
        checks = Checks(module, stage.task, shape, stage.device, stage.surroundings)
        findings.append(finding("values", checks.values))
        if findings[-1]["problem"]:
            return findings
        if place in samples:
            sampled.append(checks)
            findings += [finding(name, getattr(checks, name)) for name in _AT_SAMPLES]
        elif checks.case.how.get("wrt"):
            findings.append(finding("gradients", checks.gradients))
    if stage.device == "cuda":
        # Last, because a capture that fails leaves the stream and the random generator unusable.
        findings += [finding("cuda_graph", checks.cuda_graph) for checks in sampled]
    return findings


def finding(name: str, check: Callable[[], object]) -> Message:
    try:
        check()
    except Exception as error:
        problem = textwrap.shorten(summary(error), 300, placeholder="...")
        return {"check": name, "problem": problem, "is_wrong": isinstance(error, WrongNumbers)}
    return {"check": name, "problem": None}
