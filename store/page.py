"""Writes a run's page from its folder alone, so that it works anywhere and needs no judge."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flopsmith.agents.attempt import Attempt
from flopsmith.files import write_atomically
from flopsmith.protocol.errors import FlopsmithError, UsageError
from flopsmith.report.page.record import Allowance, AttemptRecord, Background, PageRecord
from flopsmith.report.page.render import render_page
from flopsmith.report.result import PAGE, BenchRow, Result, Spend
from flopsmith.store.replies import Transcript, transcript_name, unanswered_prompts
from flopsmith.store.run_folder import (
    BACKGROUND,
    JOURNAL,
    RESULT,
    Stored,
    load,
    read_manifest,
    writing,
)
from flopsmith.store.settings import Settings
from flopsmith.store.winner import is_as_judged

MOST_IN_FULL = 250
_SECONDS_AN_ATTEMPT = 0.2
"""A page takes longer to write with each attempt, so it is left to stand longer."""


class PageWriter:
    """Keeps the page of a run in progress up to date. A fault of the page never ends the run."""

    def __init__(self, run: Path, notice: Callable[[str], None]) -> None:
        self._run, self._notice = run, notice
        self.is_stale = False

    def refresh(self, result: Result) -> None:
        """Writes the page for a new result, or puts that off while the last page is recent."""
        self.is_stale = True
        if result.status == "done":
            self.flush()
        elif not self._is_recent(len(result.attempts)):
            self.is_stale = self._try_to_write() is not None

    def flush(self) -> None:
        """Writes the page if it is stale, and gives notice if that fails."""
        is_stale, self.is_stale = self.is_stale, False
        if is_stale and (fault := self._try_to_write()):
            with suppress(FlopsmithError):
                self._notice(f"The run is safe, but has no {PAGE}: {fault}")

    def _is_recent(self, attempts: int) -> bool:
        with suppress(OSError):
            age = time.time() - (self._run / PAGE).stat().st_mtime
            return abs(age) < _SECONDS_AN_ATTEMPT * attempts
        return False

    def _try_to_write(self) -> Exception | None:
        try:
            write_page(self._run)
        except Exception as fault:
            with suppress(OSError):  # An older page would pass for this one.
                (self._run / PAGE).unlink()
            return fault
        return None


def write_page(run: Path) -> Path:
    """Writes `report.html`. It takes no lock: each file is whole, even while the run goes on."""
    page = render_page(_read_record(run))
    with writing(run / PAGE):
        write_atomically(run / PAGE, page)
    return run / PAGE


def _add_peers_of_bench_1(run: Path, result: Result, best: str) -> None:
    """A bench folder of the first releases has the time of `torch.compile` in a file apart."""
    identity = hashlib.sha256((best + result.device.model_dump_json()).encode()).hexdigest()
    row = _unless_damaged(run / JOURNAL / f"peers-{identity[:20]}.json", BenchRow)
    speed = result.best.verdict.speed
    if row is None or speed is None or speed.over_compiled:
        return
    result.notes += [note for note in row.notes if note not in result.best.verdict.warnings]
    if row.speed and not any(note.startswith("The winner failed here") for note in row.notes):
        speed.compiled_us, speed.over_compiled = row.speed.compiled_us, row.speed.over_compiled


def _read_record(run: Path) -> PageRecord:
    manifest, result = read_manifest(run), _read_result(run)
    settings = Settings.of({name: manifest.settings.get(name) for name in Settings.model_fields})
    start, best = manifest.task.start, _kernel(run, result.best.file)
    background = _unless_damaged(run / BACKGROUND, Background)
    _add_peers_of_bench_1(run, result, best or "")
    in_full = _worth_showing(result)
    files = {attempt.id: attempt.file for attempt in result.attempts}
    return PageRecord(
        result=result,
        optimizes=settings.optimize,
        allowance=Allowance(
            settings.rounds, settings.max_minutes, settings.max_tokens, settings.max_dollars
        ),
        seconds=manifest.seconds,
        start=start,
        best=best,
        file=manifest.task.origin.path if manifest.task.origin else None,
        is_edited=best is not None and not is_as_judged(run, start, best.encode()),
        entries=[
            _in_full(run, attempt, start, files)
            if attempt.id in in_full
            else AttemptRecord(attempt, is_brief=True)
            for attempt in result.attempts
        ],
        background=background if background and background.device == result.device else None,
    )


def _read_result(run: Path) -> Result:
    result = load(run / RESULT, Result)
    if result is None:
        raise UsageError(
            f"{run} has no {RESULT} yet, so there is nothing to report. "
            "`flopsmith run --resume` makes it."
        )
    if result.status != "done":  # Inside another graph, nobody stores that a run waits.
        result.waiting_for = unanswered_prompts(run)
        result.status = "waiting" if result.waiting_for else "running"
    return result


def _worth_showing(result: Result) -> set[int]:
    """The attempts to show in full: the winners, the steps that led to them, then the latest."""
    winners = {result.best.attempt, result.translation.attempt if result.translation else 0}
    ranked = sorted(result.attempts, key=lambda one: (one.id in winners, one.promoted, one.id))
    return {attempt.id for attempt in ranked[-MOST_IN_FULL:]}


def _in_full(
    run: Path, attempt: Attempt, start: str, files: dict[int, str | None]
) -> AttemptRecord:
    author, evaluator = (
        _unless_damaged(run / transcript_name(attempt.id, role), Transcript) or Transcript()
        for role in ("author", "evaluator")
    )
    spend = Spend.total([reply.spend for reply in (*author.replies, *evaluator.replies)])
    # The tuned start, and the parents in a replay, are in no file of their own.
    edited = author.assignment.source if author.assignment and author.replies else None
    if edited is None:
        edited = _kernel(run, files.get(attempt.parent)) if attempt.parent else start
    return AttemptRecord(attempt, _kernel(run, attempt.file), edited, spend)


def _kernel(run: Path, name: str | None) -> str | None:
    """The file's text, unless it lies outside the folder: a page is made to be shared."""
    with suppress(OSError, ValueError, RuntimeError):
        path = (run / (name or "")).resolve()
        if path.is_relative_to(run.resolve()) and path.is_file():
            return path.read_bytes().decode()
    return None


def _unless_damaged(path: Path, kind: type[Stored]) -> Stored | None:
    with suppress(UsageError):
        return load(path, kind)
    return None
