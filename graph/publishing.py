"""Writes what a run has found so far: the best kernel, its diff, the result and the page."""

import time
from contextlib import suppress
from typing import Any

from flopsmith.export.outcome import gradient_cautions
from flopsmith.graph.context import Kernel, Run
from flopsmith.graph.reporting import try_to_write_page
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.report.page.record import Background
from flopsmith.report.page.roof import Roof
from flopsmith.report.result import PAGE, Best, Result
from flopsmith.store.folder import BACKGROUND, BEST, RESULT, damaged
from flopsmith.store.settings import MANUAL
from flopsmith.store.winner import write_winner

_PAGE_SECONDS_AN_ATTEMPT = 0.2
"""A page takes longer to write with each attempt, so it is left to stand longer."""


def publish(run: Run, best: Kernel, **fields: Any) -> Result:
    """`fields` are those of the result."""
    setup = run.judge.setup
    result = Result(
        run=run.manifest.name,
        task=run.manifest.task.name,
        model=run.cast.name,
        device=run.device,
        starts_from_eager=setup.starts_from_eager(run.judge.dry_run(setup.start_source)),
        status="running",
        best=Best(file=BEST, verdict=best.verdict, attempt=best.id, tuning=best.tuning),
        attempts=run.all_attempts(),
        usage=run.budget.spend,
    ).model_copy(update=fields)
    result.notes = [*result.notes, *gradient_cautions(run.manifest.task, result)]
    run.folder.amend(seconds=run.budget.seconds)
    if kept := write_winner(run.folder, best.source):
        run.events.send("notice", text=f"{BEST} was edited. That version is kept as {kept}.")
    run.folder.store(RESULT, result)
    with suppress(Exception):  # The page can do without it.
        run.folder.store(BACKGROUND, _background(run, best))
    _refresh_page(run, result)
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
    _refresh_page(run, result)
    return result


def expect_to_wait(run: Run) -> None:
    """A manual run stops in the middle of a node, and its page has to name the prompts."""
    if run.cast.name == MANUAL:
        _put_off_page(run)


def _refresh_page(run: Run, result: Result) -> None:
    run.folder.before_close = None
    if result.status == "done":
        _write_page(run)
    elif _page_is_recent(run, result) or try_to_write_page(run.folder.path):
        _put_off_page(run)


def _page_is_recent(run: Run, result: Result) -> bool:
    with suppress(OSError):
        age = time.time() - (run.folder.path / PAGE).stat().st_mtime
        return abs(age) < _PAGE_SECONDS_AN_ATTEMPT * len(result.attempts)
    return False


def _put_off_page(run: Run) -> None:
    run.folder.before_close = lambda: _write_page(run)


def _write_page(run: Run) -> None:
    if fault := try_to_write_page(run.folder.path):
        with suppress(FlopsmithError):
            run.events.send("notice", text=f"The run is safe, but has no {PAGE}: {fault}")


def _background(run: Run, best: Kernel) -> Background:
    """From what the judge has already found. The page is worth no work in the sandbox."""
    setup, start = run.judge.setup, run.kernel(0)
    return Background(
        device=run.device,
        signature=setup.signature,
        shapes=setup.bench,
        roof=Roof.of(setup, run.judge.dry_run(setup.start_source)),
        tuned_start=start.verdict.speed if start.tuning else None,
        profile=run.judge.recall("profile", [run.kernel(best.id).source], Profile),
    )
