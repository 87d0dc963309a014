"""Writes a run's page from its folder alone, so that it works anywhere and needs no judge."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.attempt import Attempt
from flopsmith.graph.prices import spend_on
from flopsmith.graph.stand_ins import unanswered_prompts
from flopsmith.judge.verdict import Speed
from flopsmith.protocol.errors import UsageError
from flopsmith.report.bench import Row
from flopsmith.report.page.record import Allowance, Background, Entry, Record
from flopsmith.report.page.render import render_page
from flopsmith.report.result import PAGE, Device, Result, Spend
from flopsmith.store.folder import (
    BACKGROUND,
    JOURNAL,
    RESULT,
    load,
    read_manifest,
    write_whole,
)
from flopsmith.store.replies import Recording, recording_name
from flopsmith.store.settings import Settings

MOST_IN_FULL = 250
WINNER_FAILED = "The winner failed here, so the start counts"

_Stored = TypeVar("_Stored", bound=BaseModel)


def write_page(folder: Path) -> Path:
    """It takes no lock: every file that it reads is whole, even while the run goes on."""
    write_whole(folder / PAGE, render_page(read_record(folder)))
    return folder / PAGE


def try_to_write_page(folder: Path) -> Exception | None:
    """For a run, which is worth more than its page."""
    try:
        write_page(folder)
    except Exception as fault:
        with suppress(OSError):  # An older page would pass for this one.
            (folder / PAGE).unlink()
        return fault
    return None


def peers_name(source: str, device: Device) -> str:
    """Where a benchmark keeps a winner's timing against its peers."""
    identity = hashlib.sha256((source + device.model_dump_json()).encode()).hexdigest()
    return f"{JOURNAL}/peers-{identity[:20]}.json"


def read_record(folder: Path) -> Record:
    manifest, result = read_manifest(folder), _read_result(folder)
    stored = {k: v for k, v in manifest.settings.items() if k in Settings.model_fields}
    settings, start = Settings.of(stored), manifest.task.start
    best = _kernel(folder, result.best.file)
    background = _if_whole(folder / BACKGROUND, Background)
    row = _if_whole(folder / peers_name(best, result.device), Row) if best else None
    in_full = _worth_showing(result)
    files = {each.id: each.file for each in result.attempts}
    return Record(
        result=result,
        optimizes=settings.optimize,
        allowance=Allowance(
            settings.rounds, settings.max_minutes, settings.max_tokens, settings.max_dollars
        ),
        seconds=manifest.seconds,
        start=start,
        best=best,
        entries=[
            _entry(folder, each, start, files) if each.id in in_full else Entry(each, is_brief=True)
            for each in result.attempts
        ],
        background=background if background and background.device == result.device else None,
        bench_race=_race_of_winner(row),
        bench_notes=row.notes if row else [],
    )


def _read_result(folder: Path) -> Result:
    result = load(folder / RESULT, Result)
    if result is None:
        raise UsageError(
            f"{folder} has no {RESULT} yet, so there is nothing to report. "
            "`flopsmith run --resume` makes it."
        )
    if result.status != "done":  # Inside another graph, nobody stores that a run waits.
        result.waiting_for = unanswered_prompts(folder)
        result.status = "waiting" if result.waiting_for else "running"
    return result


def _worth_showing(result: Result) -> set[int]:
    """The winners, the steps that led to them, and then the latest."""
    winners = {result.best.attempt, result.translation.attempt if result.translation else 0}
    ranked = sorted(result.attempts, key=lambda each: (each.id in winners, each.promoted, each.id))
    return {each.id for each in ranked[-MOST_IN_FULL:]}


def _entry(folder: Path, attempt: Attempt, start: str, files: dict[int, str | None]) -> Entry:
    author = _if_whole(folder / recording_name(attempt.id, "author"), Recording) or Recording()
    critic = _if_whole(folder / recording_name(attempt.id, "evaluator"), Recording) or Recording()
    spend = Spend()
    for reply in (*author.replies, *critic.replies):
        spend = spend.plus(spend_on(reply.model, Reply(reply.message)))
    # The tuned start, and the parents in a replay, are in no file of their own.
    edited = author.assignment.source if author.assignment and author.replies else None
    if edited is None:
        edited = _kernel(folder, files.get(attempt.parent)) if attempt.parent else start
    return Entry(attempt, _kernel(folder, attempt.file), edited, spend)


def _race_of_winner(row: Row | None) -> Speed | None:
    if row is None or any(note.startswith(WINNER_FAILED) for note in row.notes):
        return None
    return row.speed


def _kernel(folder: Path, name: str | None) -> str | None:
    """A folder may come from anyone, and must not draw other files into a page that is shared."""
    with suppress(OSError, ValueError, RuntimeError):
        path = (folder / (name or "")).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return path.read_bytes().decode()
    return None


def _if_whole(path: Path, kind: type[_Stored]) -> _Stored | None:
    with suppress(UsageError):
        return load(path, kind)
    return None
