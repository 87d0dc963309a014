"""`flopsmith bench`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flopsmith.cli import options
from flopsmith.cli.output import WAITING, command
from flopsmith.protocol.errors import EnvironmentFault, UsageError


def bench(
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME_OR_PATH", help="Give it once for each task. Default: all built-in."),
    ] = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    evaluator: options.Evaluator = None,
    rounds: options.Rounds = None,
    width: options.Width = None,
    patience: options.Patience = None,
    max_minutes: options.MaxMinutes = None,
    max_tokens: options.MaxTokens = None,
    max_dollars: options.MaxDollars = None,
    tune: options.Tune = None,
    effort: options.Effort = None,
    jobs: Annotated[int, Option(min=1, max=32, help="Tasks at a time.")] = 1,
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    resume: options.Resume = None,
    replies: Annotated[
        Path | None, Option(metavar="DIR", help="With --resume: replies, named as their prompts.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run several tasks, and time each winner against eager PyTorch and torch.compile."""
    given = {
        **{"model": model, "base_url": base_url, "evaluator": evaluator},
        **{"rounds": rounds, "width": width, "patience": patience, "tune": tune, "effort": effort},
        **{"max_minutes": max_minutes, "max_tokens": max_tokens, "max_dollars": max_dollars},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout},
    }
    with command(as_json) as console:
        if resume and out:
            raise UsageError("A resumed benchmark stays in its folder. Drop --out.")
        if replies and not resume:
            raise UsageError(
                "--replies answers a benchmark that is waiting. Name it with --resume."
            )
        from flopsmith.graph.bench import run_bench
        from flopsmith.graph.bench_folder import BenchFolder
        from flopsmith.report.progress import show_task_event
        from flopsmith.report.verdict import say

        folder = (
            BenchFolder.open(resume, task or [], given)
            if resume
            else BenchFolder.create(out, task or [], given)
        )
        go_on = f"flopsmith bench --resume {shlex.quote(str(folder.path))}"
        try:
            table = run_bench(folder, replies, jobs, partial(show_task_event, console=console))
        except EnvironmentFault as fault:
            raise EnvironmentFault(f"{fault}\nGo on with: {go_on}") from fault
        finally:
            folder.close()
        if table.rows:
            console.print(f"\n{table.as_markdown()}", soft_wrap=True)
        say((str(folder.path / each) for each in table.waiting_for), "Prompt", "bold", console)
        if table.waiting_for:
            label = "Save each answer under its prompt's name in one folder, and run"
            say([f"{go_on} --replies FOLDER"], label, "bold", console)
        if as_json:
            print(table.model_dump_json(indent=2, ensure_ascii=True))
    if table.waiting_for:
        raise typer.Exit(WAITING)
