"""Writes what a run has found so far: the best kernel, its diff and the result."""

import difflib
import re
from typing import Any

from flopsmith.graph.context import Kernel, Run
from flopsmith.graph.store.folder import BEST, DIFF, RESULT
from flopsmith.report.result import Best, Result

_NO_NEWLINE = "\n\\ No newline at end of file\n"


def publish(run: Run, best: Kernel, tuning: str | None = None, **fields: Any) -> Result:
    """`fields` are those of the result."""
    result = Result(
        run=run.manifest.name,
        task=run.manifest.task.name,
        model=run.cast.name,
        device=run.device,
        status="running",
        best=Best(file=BEST, verdict=best.verdict, attempt=best.id, tuning=tuning),
        attempts=run.attempts(),
        usage=run.budget.spend,
    ).model_copy(update=fields)
    run.folder.amend(seconds=run.budget.seconds)
    run.folder.write(BEST, best.source)
    run.folder.write(DIFF, _patch(run.manifest.task.start, best.source))
    run.folder.store(RESULT, result)
    return result


def _patch(start: str, best: str) -> str:
    before, after = (re.findall(r".*\n|.+", each) for each in (start, best))
    lines = difflib.unified_diff(before, after, "a/kernel.py", "b/kernel.py")
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)
