"""`flopsmith bench`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, cast, get_args

from typer import Option

from flopsmith.cli.command import Command, Resume, command
from flopsmith.cli.output import WAITING
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.objective import Mode
from flopsmith.store.settings import (
    OF_THE_BUDGET,
    OF_THE_JUDGE,
    OF_THE_MODELS,
    OF_THE_SEARCH,
    Settings,
)


@command(*OF_THE_MODELS, *OF_THE_BUDGET, *OF_THE_SEARCH, *OF_THE_JUDGE, "objective", "out")
def bench(
    cli: Command,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME_OR_PATH", help="Give it once for each task. Default: a suite."),
    ] = None,
    suite: Annotated[
        str | None,
        Option(metavar="NAME", help="The built-in tasks: forward, the default, or training."),
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=32, help="Tasks at a time. Default: as many as fit.")
    ] = None,
    resume: Resume = None,
    replies: Annotated[
        Path | None, Option(metavar="DIR", help="With --resume: replies, named as their prompts.")
    ] = None,
) -> int:
    """Run several tasks, and time each winner against eager PyTorch and torch.compile."""
    from flopsmith.store.bench_folder import PLAN, BenchFolder

    out, console = cli.given.pop("out"), cli.console
    if resume and out:
        raise UsageError("A resumed benchmark stays in its folder. Drop --out.")
    if replies and not resume:
        raise UsageError("--replies answers a benchmark that is waiting. Name it with --resume.")
    if suite is not None:
        task = [*_tasks_of(suite), *(task or [])]
    if resume:
        folder = BenchFolder.resumed(resume, task or [], cli.given)
    else:
        folder = BenchFolder.new(out, task or [], cli.given)
    cli.judges.start_worker(Settings.without_models(folder.settings))

    from flopsmith.graph.bench import run_bench
    from flopsmith.report.terminal import say, show_task_event

    go_on = f"flopsmith bench --resume {shlex.quote(str(folder.path))}"
    try:
        table = run_bench(folder, replies, jobs, cli.judges, partial(show_task_event, console))
    except EnvironmentFault as fault:
        if (folder.path / PLAN).exists():
            raise EnvironmentFault(f"{fault}\nGo on with: {go_on}") from fault
        raise
    if table.rows:
        console.print(f"\n{table.as_markdown()}", soft_wrap=True)
    say((str(folder.path / prompt) for prompt in table.waiting_for), "Prompt", "bold", console)
    if table.waiting_for:
        label = "Save each answer under its prompt's name in one folder, and run"
        say([f"{go_on} --replies FOLDER"], label, "bold", console)
    cli.answer(table)
    return WAITING if table.waiting_for else 0


def _tasks_of(suite: str) -> list[str]:
    from flopsmith.formats.registry import built_in_tasks

    if suite not in get_args(Mode):
        raise UsageError(f"--suite is {suite!r}. Give forward or training.")
    return built_in_tasks(cast(Mode, suite))
