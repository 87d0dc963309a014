"""Runs a set of tasks, each in a run folder of its own, and tables their winners against peers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from flopsmith.graph import standalone
from flopsmith.graph.context import Run
from flopsmith.graph.judges import Judges
from flopsmith.graph.run_models import Models
from flopsmith.profiler.roofline import floor_us
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.result import BenchRow, BenchTable, Result
from flopsmith.store.bench_folder import BenchFolder
from flopsmith.store.events import Listener

_Outcome = BenchRow | list[str]
"""A task's row, or the prompts that it waits on."""


def run_bench(
    folder: BenchFolder,
    replies: Path | None,
    jobs: int | None,
    judges: Judges,
    listener: Callable[[str, dict[str, Any]], None],
) -> BenchTable:
    """A fault of the environment stops it, and can be resumed from. A bad task is a row.

    `listener` gets a task's name with each of its events.
    """
    models = Models.of_set(folder)
    room = judges.tasks_at_a_time(models.settings)
    with closing(folder.claim(models.stored())):
        answers = folder.read_replies(replies) if replies else {}
        # The most replies make the longest run, which must not be the last to start.
        ended = _side_by_side(
            sorted(folder.tasks, key=folder.count_replies, reverse=True),
            jobs or room,
            lambda task: _run(folder, task, answers.get(task, []), judges, partial(listener, task)),
        )
        outcomes = {task: ended[task] for task in folder.tasks}
        waiting = [task for task, found in outcomes.items() if isinstance(found, list)]
        table = BenchTable(
            model=folder.model,
            rows=[found for found in outcomes.values() if isinstance(found, BenchRow)],
            waiting_for=folder.gather_prompts(waiting),
        )
        folder.publish(table)
    return table


def _side_by_side(
    tasks: list[str], jobs: int, work: Callable[[str], _Outcome]
) -> dict[str, _Outcome]:
    """Starts the tasks in order, and none after a fault of the environment."""
    faults: list[EnvironmentFault] = []

    def guarded(task: str) -> _Outcome:
        if faults:  # A thread takes its next task before the others are cancelled.
            raise faults[0]
        try:
            return work(task)
        except UsageError as error:
            return BenchRow(task=task, error=str(error))
        except EnvironmentFault as fault:
            faults.append(fault)
            raise

    with ThreadPoolExecutor(jobs) as threads:
        return dict(zip(tasks, threads.map(guarded, tasks), strict=True))


def _run(
    folder: BenchFolder, task: str, replies: Sequence[str], judges: Judges, listener: Listener
) -> _Outcome:
    place, given = folder.path / task, folder.settings_for(task) | {"torch_compile": "full"}
    with standalone.begin_or_resume(
        place, lambda: folder.tasks[task], given, judges, listener, replies, folder.accepts_code
    ) as run:
        result = standalone.drive(run)
        return result.waiting_for if result.status == "waiting" else _row(task, run, result)


def _row(task: str, run: Run, result: Result) -> BenchRow:
    setup, verdict = run.judge.setup, result.best.verdict
    start = run.judge.dry_run(setup.start_source)
    lacks = [gap for gap in verdict.unchecked if gap.startswith("torch.compile")]
    return BenchRow(
        task=task,
        device=run.device,
        speed=verdict.speed,
        floor_us=floor_us(setup.work, start, setup.card, setup.ceilings),
        rounds=max((attempt.round for attempt in result.attempts), default=0),
        usage=result.usage,
        seconds=run.folder.manifest.seconds,
        notes=[*verdict.warnings, *(lacks if run.device.present else [])],
    )
