"""Runs a set of tasks, each in a run folder of its own, and times their winners against peers."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from flopsmith.graph import driver
from flopsmith.graph.bench_folder import BenchFolder
from flopsmith.graph.reporting import WINNER_FAILED, peers_name, try_to_write_page
from flopsmith.graph.resuming import reopen
from flopsmith.judge.client import SandboxedJudge
from flopsmith.profiler.roofline import floor_us
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.bench import Row, Table
from flopsmith.report.result import Result
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.store.folder import BEST, MANIFEST, RunFolder, read_manifest
from flopsmith.store.settings import Settings

Listener = Callable[[str, dict[str, Any]], None]
"""Gets a task's name with each of its run's events."""
_Outcome = TypeVar("_Outcome")


class _Run(NamedTuple):
    result: Result
    settings: Settings


def run_bench(folder: BenchFolder, replies: Path | None, jobs: int, listener: Listener) -> Table:
    """A fault of the environment stops it, and can be resumed from. A bad task is a row."""
    answers = folder.read_replies(replies) if replies else {}
    outcomes = _for_each(
        folder.tasks, jobs, lambda name: _run_task(folder, name, answers.get(name, []), listener)
    )
    runs = {name: each for name, each in outcomes.items() if not isinstance(each, Row)}
    done = {name: each for name, each in runs.items() if each.result.status != "waiting"}
    # Only now, so that the peers' compiles overlap each other and hold up no run's timings.
    outcomes |= _for_each(done, jobs, lambda name: _row(folder, name, done[name], listener))
    waiting = {name: each.result.waiting_for for name, each in runs.items() if name not in done}
    table = Table(
        model=folder.model,
        rows=[each for each in outcomes.values() if isinstance(each, Row)],
        waiting_for=folder.gather_prompts(waiting),
    )
    folder.publish(table)
    return table


def _for_each(
    names: Collection[str], jobs: int, work: Callable[[str], _Outcome]
) -> dict[str, _Outcome | Row]:
    faults: list[EnvironmentFault] = []

    def guarded(name: str) -> _Outcome | Row:
        if faults:  # A thread takes its next task before the pool is shut down.
            raise faults[0]
        try:
            return work(name)
        except UsageError as error:
            return Row(task=name, error=str(error))
        except EnvironmentFault as fault:
            faults.append(fault)
            raise

    pool = ThreadPoolExecutor(jobs)
    try:
        return dict(zip(names, pool.map(guarded, names), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _run_task(folder: BenchFolder, name: str, replies: Sequence[str], listener: Listener) -> _Run:
    place, given = folder.path / name, folder.settings_for(name)
    if (place / MANIFEST).exists():
        cast, run = reopen(place, given, replies, folder.accepts_code)
    else:
        cast, run = driver.begin(folder.tasks[name], given | {"out": place})
    return _Run(driver.drive(cast, run, lambda event: listener(name, event)), cast.settings)


def _row(folder: BenchFolder, name: str, done: _Run, listener: Listener) -> Row:
    place, (result, settings) = folder.path / name, done
    run = RunFolder.open(place)
    try:
        source = run.read(BEST)
        stored = peers_name(source, result.device)
        if (row := run.load(stored, Row)) is None:
            listener(name, {"event": "notice", "text": "timing it against its peers"})
            run.store(stored, row := _measure(place, source, result, settings))
            if fault := try_to_write_page(place):
                listener(name, {"event": "notice", "text": f"its page was not written: {fault}"})
    finally:
        run.close()
    rounds = max((each.round for each in result.attempts), default=0)
    spent = {"rounds": rounds, "usage": result.usage, "seconds": read_manifest(place).seconds}
    return row.model_copy(update={"task": name, **spent})


def _measure(place: Path, source: str, result: Result, settings: Settings) -> Row:
    task, sandbox = read_manifest(place).task, choose_sandbox(settings.sandbox, settings.python)
    with SandboxedJudge.alone(task, sandbox, settings.target, settings.timeout) as judge:
        verdict, notes = judge.check_against_peers(source), []
        if verdict.failure and source != task.start:
            notes.append(f"{WINNER_FAILED}: {verdict.failure.message}")
            verdict = judge.check_against_peers(task.start)
        setup = judge.setup
        floor = floor_us(setup.work, judge.dry_run(task.start), setup.card, setup.ceilings)
    return Row(
        task=task.name,
        error=verdict.failure.message if verdict.failure else None,
        device=result.device,
        speed=verdict.speed,
        floor_us=floor,
        notes=[*notes, *verdict.warnings],
    )
