"""Writes what a run has found so far: the best kernel, its diff, the result and the page."""

import zlib
from contextlib import suppress
from typing import Any

from flopsmith.export.outcome import gradient_cautions
from flopsmith.graph.context import JudgedKernel, Run
from flopsmith.graph.judges import starts_from_eager
from flopsmith.profiler.profile import Profile
from flopsmith.report.page.record import Background, Roof
from flopsmith.report.result import Best, Result
from flopsmith.store.run_folder import BACKGROUND, BEST, DIFF, RESULT, damaged, writing
from flopsmith.store.winner import is_as_judged, winner_diff


def publish(run: Run, best: JudgedKernel, **fields: Any) -> Result:
    """Writes a new result around the given kernel. `fields` are those of the result."""
    task = run.manifest.task
    result = Result(
        run=run.manifest.name,
        task=task.name,
        model=run.models.name,
        device=run.device,
        starts_from_eager=starts_from_eager(run.judge),
        status="running",
        best=Best(file=BEST, verdict=best.verdict, attempt=best.id, tuning=best.tuning),
        attempts=run.all_attempts(),
        usage=run.budget.spend,
    ).model_copy(update=fields)
    result.notes = [*result.notes, *gradient_cautions(task, result)]
    _keep_an_edited_winner(run, best.source)
    run.folder.write(BEST, best.source)
    run.folder.write(DIFF, winner_diff(task.start, best.source.encode()))
    with suppress(Exception):  # The page can do without it.
        run.folder.store(BACKGROUND, _background(run, best))
    return _store(run, result)


def amend_result(run: Run, **fields: Any) -> Result:
    """Brings the result up to date, and leaves its Triton kernel as it is."""
    stored = run.folder.load(RESULT, Result)
    if stored is None:
        raise damaged(run.folder.path / RESULT, "it is missing")
    news = {"attempts": run.all_attempts(), "usage": run.budget.spend, "waiting_for": []}
    return _store(run, stored.model_copy(update={**news, "status": "running", **fields}))


def _store(run: Run, result: Result) -> Result:
    run.folder.amend(seconds=run.budget.seconds)
    run.folder.store(RESULT, result)
    run.page.refresh(result)
    return result


def _keep_an_edited_winner(run: Run, source: str) -> None:
    """Copies `best.py` aside if its user has edited it."""
    path, start = run.folder.path, run.manifest.task.start
    with writing(path / BEST):
        present = (path / BEST).read_bytes() if (path / BEST).is_file() else b""
        if present in (b"", source.encode()):
            return
        if (path / DIFF).is_file() and is_as_judged(path, start, present):
            return
    run.folder.write(kept := f"best-edited-{zlib.crc32(present):08x}.py", present)
    run.events.notice(f"{BEST} was edited. That version is kept as {kept}.")


def _background(run: Run, best: JudgedKernel) -> Background:
    """From what the judge has already found. The page is worth no work in the sandbox."""
    setup, start = run.judge.setup, run.kernel(0)
    return Background(
        device=run.device,
        signature=setup.signature,
        shapes=setup.bench,
        signatures=[workload.signature for workload in setup.workloads],
        roof=Roof.of(setup, run.judge.dry_run(setup.start_source)),
        tuned_start=start.verdict.speed if start.tuning else None,
        profile=run.journal.recall("profile", [run.kernel(best.id).source], Profile),
    )
