"""Runs a set of tasks, each in a run folder of its own, and tables their winners against peers."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from flopsmith.formats.registry import built_in_tasks
from flopsmith.graph import standalone
from flopsmith.graph.context import Run
from flopsmith.graph.judges import Judges
from flopsmith.graph.model.context import accelerating
from flopsmith.graph.model.wiring import drive
from flopsmith.graph.run_models import Models
from flopsmith.judge.verdict import Ratio
from flopsmith.profiler.roofline import floor_us
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError, UsageError
from flopsmith.protocol.model import Setting
from flopsmith.report.acceleration import ModelResult
from flopsmith.report.result import BenchRow, BenchTable, Result
from flopsmith.store.bench_folder import BenchFolder
from flopsmith.store.events import Listener
from flopsmith.store.model_folder import ModelFolder

_Outcome = BenchRow | list[str]
"""A task's row, or the names of its runs that wait for a reply."""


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
    is_training = not set(folder.tasks.values()).isdisjoint(built_in_tasks("training"))
    room = judges.tasks_at_a_time(models.settings, "training" if is_training else "forward")
    apps = {app: folder.folder_of(app) for app in folder.tasks if folder.plan.has_apps}
    with closing(folder.claim(models.stored())):
        answers = folder.read_replies(replies) if replies else {}

        def work(task: str) -> _Outcome:
            if task in apps:
                return _accelerate(apps[task], answers, judges, partial(listener, task))
            return _run(folder, task, answers.pop(task, []), judges, partial(listener, task))

        def say(task: str, text: str) -> None:
            listener(task, {"event": "notice", "text": text})

        # The most replies make the longest run, which must not be the last to start.
        tasks = sorted(folder.tasks, key=folder.count_replies, reverse=True)
        # A model's settings and regions fill the machine by themselves.
        ended = _side_by_side(tasks, jobs or (1 if apps else room), work, say)
        outcomes = {task: ended[task] for task in folder.tasks}
        waiting = [run for found in outcomes.values() if isinstance(found, list) for run in found]
        table = BenchTable(
            model=folder.model,
            has_apps=folder.plan.has_apps,
            rows=[found for found in outcomes.values() if isinstance(found, BenchRow)],
            waiting_for=folder.gather_prompts(waiting),
        )
        folder.publish(table)
    return table


def _side_by_side(
    tasks: list[str], jobs: int, work: Callable[[str], _Outcome], say: Callable[[str, str], None]
) -> dict[str, _Outcome]:
    """Starts the tasks in order, and none after a fault of the environment.

    A job whose task finds the GPU's memory full ends, and leaves that task to the other jobs.
    """
    waiting, ended, faults = deque(tasks), dict[str, _Outcome](), list[EnvironmentFault]()
    lock, jobs = threading.Lock(), min(jobs, len(tasks))

    def job(is_alone: bool) -> None:
        while True:
            with lock:
                if faults or not waiting:
                    return
                task = waiting.popleft()
            try:
                ended[task] = work(task)
            except UsageError as error:
                say(task, str(error))
                ended[task] = BenchRow(task=task, error=str(error))
            except EnvironmentFault as fault:
                if is_alone or "memory" not in str(fault):
                    faults.append(fault)
                else:
                    say(task, "The GPU's memory is full, so it waits for another task to end.")
                    waiting.append(task)
                return

    with ThreadPoolExecutor(jobs) as threads:
        try:
            list(threads.map(job, [jobs == 1] * jobs))
        except BaseException:
            waiting.clear()  # Or Ctrl-C would wait for all the tasks.
            raise
    job(is_alone=True)
    if faults:
        raise faults[0]
    return ended


def _run(
    folder: BenchFolder, task: str, replies: Sequence[str], judges: Judges, listener: Listener
) -> _Outcome:
    place, given = folder.path / task, folder.settings_for(task) | {"torch_compile": "full"}
    with standalone.begin_or_resume(
        place, lambda: folder.tasks[task], given, judges, listener, replies, folder.accepts_code
    ) as run:
        result = standalone.drive(run)
        return [task] if result.status == "waiting" else _row(task, run, result)


def _accelerate(
    folder: ModelFolder, replies: dict[str, list[str]], judges: Judges, listener: Listener
) -> _Outcome:
    app = folder.path.name
    with accelerating(folder, judges, listener) as work:
        work.replies = {region: replies.get(f"{app}-{region}", []) for region in folder.runs}
        try:
            result = drive(work)
        except FlopsmithError as error:
            if work.models.author:  # The fault may be that model's, and recur in each app.
                raise
            return BenchRow(task=app, error=str(error))
    if result.status == "waiting":
        return [f"{app}-{region.id}" for region in result.regions if region.run]
    return _row_of_model(app, result)


def _row_of_model(app: str, result: ModelResult) -> BenchRow:
    """Its peer is the best PyTorch setting, which is seldom eager."""
    speed, peer = result.speed.model_copy(), result.speed.start_us
    times = {str(tried.setting): tried.time_us for tried in result.settings}
    speed.torch_us, speed.over_torch = times.get(str(Setting())), None
    speed.compiled_us = peer
    speed.over_compiled = Ratio(speedup=speed.speedup, low=speed.low, high=speed.high)
    kept = ", ".join(region.id for region in result.regions if region.kept) or "nothing"
    reasons = {one.id: one.reason.partition("\n")[0] for one in result.regions if one.reason}
    dropped = (f"Not kept: {region}, as {reason}" for region, reason in reasons.items())
    return BenchRow(
        task=app,
        device=result.device,
        speed=speed,
        floor_us=result.floor_us,
        rounds=sum(region.rounds for region in result.regions),
        usage=result.usage,
        seconds=result.seconds,
        notes=[f"Against {result.setting}. Kept: {kept}.", *dropped],
    )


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
