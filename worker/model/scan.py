"""In the referee: has a runner find an app's regions, and write tasks for those that matter."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from flopsmith.protocol import model as jobs
from flopsmith.protocol.errors import EnvironmentFault, UsageError, is_out_of_memory
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import (
    BUILD_SECONDS,
    MOST_TASKS,
    TASK_SECONDS,
    Scan,
    ScanApp,
    WrittenTask,
)
from flopsmith.worker.model.host import FREE_SHARE, AppHost
from flopsmith.worker.model.trials import Search
from flopsmith.worker.referee.runners import Runner, RunnerBug

_LEAST_HEADROOM = 0.002
"""Of the step's time, for a region to get a task unasked."""


def scan(request: ScanApp, host: AppHost) -> jobs.ScanReport:
    app, lease = host.setup.app, host.lease
    trusted = request.module is None
    try:
        with lease.held("shared"), ExitStack() as stack:
            search = stack.enter_context(closing(Search(request, host)))
            trials = search.run() if host.setup.on_gpu else None
            if (runner := search.first_runner) is None:
                runner = stack.enter_context(host.runner(jobs.Setting(), BUILD_SECONDS, trusted))
                # A first step fills caches and makes an optimizer's state, and later ones do not.
                runner.ask(jobs.StartApp(app.entry, None, 1, request.module))
            runner.allow(BUILD_SECONDS)
            with lease.held("alone"):
                found = runner.ask(jobs.FindRegions(request.rates, request.compilers, trials))
            ids = _worth_a_task(found, request.wanted) if trusted else []
            written = _write_tasks(runner, ids, app.files, found.best.uses_graphs)
    except Refused as refusal:
        _blame_other_jobs(host, {"the step": refusal.message})
        reason = refusal.message.rstrip(".")
        raise UsageError(f"{Path(app.entry).name} cannot be scanned: {reason}.") from refusal
    problems = {f"the setting {tried.setting}": tried.problem for tried in found.settings}
    _blame_other_jobs(
        host, problems | {f"the task of {id}": t.problem for id, t in written.items()}
    )
    unasked = "it ranks too low; name it with --region" if trusted else "winners are applied"
    regions, tasks = [], {}
    for region in found.regions:
        task = written.get(region.id, WrittenTask(problem=unasked))
        if task.files:
            files = task.files.items()
            tasks[region.id] = {
                name: None if app.files.get(name) == text else text for name, text in files
            }
        place = f"tasks/{region.id}" if task.files else None
        regions.append(replace(region, task=place, served=task.served, no_task=task.problem))
    return jobs.ScanReport(replace(found, regions=regions), tasks)


def _blame_other_jobs(host: AppHost, problems: dict[str, str | None]) -> None:
    """Raises if they took the memory that something lacked. Our runners must have ended.

    A scan that went on without its best setting would flatter every later speedup.
    """
    starved = [name for name, problem in problems.items() if is_out_of_memory(problem)]
    if starved and host.setup.on_gpu:
        free, whole = torch.cuda.mem_get_info()
        if free < FREE_SHARE * whole:
            raise EnvironmentFault(
                f"The GPU has too little free memory for {starved[0]}: other jobs hold "
                f"{(whole - free) / 1e9:.0f} of its {whole / 1e9:.0f} GB. Try again when they have "
                "ended, or with fewer settings, named by --setting."
            )


def _worth_a_task(found: Scan, wanted: tuple[str, ...]) -> list[str]:
    named = [region.id for region in found.regions if {region.id, region.name} & set(wanted)]
    least_us = _LEAST_HEADROOM * found.time_us
    ranked = [region.id for region in found.regions if region.headroom_us >= least_us]
    return list(dict.fromkeys(named + ranked[:MOST_TASKS]))[: 2 * MOST_TASKS]


def _write_tasks(
    runner: Runner, ids: list[str], project: dict[str, str], cuda_graphs: bool
) -> dict[str, WrittenTask]:
    """The scan stands even if this takes the runner down."""
    written: dict[str, WrittenTask] = {}
    try:
        runner.allow(BUILD_SECONDS)
        if ids:
            runner.ask(jobs.RecordRegions(ids))
        for id in ids:
            runner.allow(TASK_SECONDS)
            try:
                written[id] = runner.ask(jobs.WriteTask(id, project, cuda_graphs))
            except (Refused, RunnerBug) as error:
                if not runner.alive:
                    raise
                written[id] = WrittenTask(problem=f"writing it failed: {error}")
    except Refused as refusal:
        reason = f"writing the tasks ended early: {refusal.message[:300]}"
        return dict.fromkeys(ids, WrittenTask(problem=reason)) | written
    return written
