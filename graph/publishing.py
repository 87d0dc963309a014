"""Writes what a run has found so far: the best kernel, its diff and the result."""

import difflib
import re
from typing import Any

from flopsmith.graph.context import Kernel, Run
from flopsmith.graph.store.folder import BEST, DIFF, RESULT, damaged
from flopsmith.report.result import Best, Result

_NO_NEWLINE = "\n\\ No newline at end of file\n"


def publish(run: Run, best: Kernel, **fields: Any) -> Result:
    """`fields` are those of the result."""
    result = Result(
        run=run.manifest.name,
        task=run.manifest.task.name,
        model=run.cast.name,
        device=run.device,
        status="running",
        best=Best(file=BEST, verdict=best.verdict, attempt=best.id, tuning=best.tuning),
        attempts=run.all_attempts(),
        usage=run.budget.spend,
    ).model_copy(update=fields)
    run.folder.amend(seconds=run.budget.seconds)
    run.folder.write(BEST, best.source)
    run.folder.write(DIFF, _patch(run.manifest.task.start, best.source))
    run.folder.store(RESULT, result)
    return result


def amend_result(run: Run, **fields: Any) -> Result:
    """Brings the result up to date, and leaves its Triton kernel as it is."""
    stored = run.folder.load(RESULT, Result)
    if stored is None:
        raise damaged(run.folder.path / RESULT, "it is missing")
    news = {"attempts": run.all_attempts(), "usage": run.budget.spend, "waiting_for": []}
    result = stored.model_copy(update={**news, "status": "running", **fields})
    run.folder.amend(seconds=run.budget.seconds)
    run.folder.store(RESULT, result)
    return result


def _patch(start: str, best: str) -> str:
    before, after = (re.findall(r".*\n|.+", each) for each in (start, best))
    lines = difflib.unified_diff(before, after, "a/kernel.py", "b/kernel.py")
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)
