"""`flopsmith bench`."""

import shlex
from functools import partial
from typing import Annotated, cast, get_args

from typer import Option

from flopsmith.cli.command import Command, Jobs, ReplyFolder, Resume, command
from flopsmith.cli.output import WAITING
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.objective import Mode
from flopsmith.store.settings import (
    OF_THE_BUDGET,
    OF_THE_JUDGE,
    OF_THE_MODELS,
    OF_THE_SCAN,
    OF_THE_SEARCH,
    Settings,
)

_MODELS = "models"
_OF_APPS = (*OF_THE_SCAN, "max_regions", "rescan")


@command(
    *(*OF_THE_MODELS, *OF_THE_BUDGET, *OF_THE_SEARCH, *OF_THE_JUDGE),
    *(*_OF_APPS, "objective", "out"),
)
def bench(
    cli: Command,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME_OR_PATH", help="Give it once for each task. Default: a suite."),
    ] = None,
    suite: Annotated[
        str | None,
        Option(metavar="NAME", help="forward (the default), training or models."),
    ] = None,
    jobs: Jobs = None,
    resume: Resume = None,
    replies: ReplyFolder = None,
) -> int:
    """Run several tasks, and time each winner against eager PyTorch and torch.compile."""
    from flopsmith.store.bench_folder import PLAN, BenchFolder

    out, console = cli.given.pop("out"), cli.console
    if resume and out:
        raise UsageError("A resumed benchmark stays in its folder. Drop --out.")
    if replies and not resume:
        raise UsageError("--replies answers a benchmark that is waiting. Name it with --resume.")
    if suite not in (None, _MODELS):
        task = [*_tasks_of(suite), *(task or [])]
    if resume:
        folder = BenchFolder.resumed(resume, task or [], cli.given)
    else:
        folder = BenchFolder.new(out, task or [], cli.given, suite == _MODELS)
    for name in () if folder.plan.has_apps else _OF_APPS:
        if cli.given[name] is not None:
            raise UsageError(f"--{name.replace('_', '-')} is for --suite {_MODELS}. Leave it out.")
    cli.judges.start_worker(Settings.without_models(folder.settings))

    from flopsmith.graph.bench import run_bench
    from flopsmith.report.acceleration import show_app_event
    from flopsmith.report.terminal import show_prompts, show_task_event

    go_on = f"flopsmith bench --resume {shlex.quote(str(folder.path))}"
    show = partial(show_app_event if folder.plan.has_apps else show_task_event, console)
    try:
        table = run_bench(folder, replies, jobs, cli.judges, show)
    except EnvironmentFault as fault:
        if (folder.path / PLAN).exists():
            raise EnvironmentFault(f"{fault}\nGo on with: {go_on}") from fault
        raise
    if table.rows:
        console.print(f"\n{table.as_markdown()}", soft_wrap=True)
    show_prompts(table.waiting_for, folder.path, "bench", console)
    cli.answer(table)
    return WAITING if table.waiting_for else 0


def _tasks_of(suite: str | None) -> list[str]:
    from flopsmith.formats.registry import built_in_tasks

    if suite not in get_args(Mode):
        raise UsageError(f"--suite is {suite!r}. Give forward, training or models.")
    return built_in_tasks(cast(Mode, suite))
