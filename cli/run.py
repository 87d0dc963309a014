"""`flopsmith run`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flopsmith.cli import options
from flopsmith.cli.output import WAITING, command, on_interrupt
from flopsmith.worker.errors import EnvironmentFault, UsageError

_MODEL_HELP = (
    "A model at an OpenAI-compatible endpoint, or builtin (the tuner alone), manual or "
    "replay:RUN. Default: FLOPSMITH_MODEL; else, with OPENAI_API_KEY, an OpenAI model; else builtin."
)


def run(
    task: Annotated[str | None, Option(metavar="NAME_OR_PATH", help=options.TASK_HELP)] = None,
    model: Annotated[str | None, Option(metavar="NAME", help=_MODEL_HELP)] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The model's endpoint.")] = None,
    evaluator: Annotated[
        str | None, Option(metavar="NAME", help="Default: --model. builtin is the rules alone.")
    ] = None,
    rounds: Annotated[int | None, Option(help="A repair is a round. Default: 8.")] = None,
    width: Annotated[int | None, Option(help="Attempts side by side. Default: 1.")] = None,
    patience: Annotated[int | None, Option(help="Rounds without a gain. Default: 4.")] = None,
    max_minutes: Annotated[float | None, Option(help="Default: 60.")] = None,
    max_tokens: Annotated[int | None, Option(help="Default: 1,000,000.")] = None,
    max_dollars: Annotated[float | None, Option(help="Default: 5.")] = None,
    no_tune: Annotated[bool, Option("--no-tune", help="Search no parameters.")] = False,
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
    ] = None,
    resume: Annotated[Path | None, Option(metavar="DIR", help="Go on with this run.")] = None,
    reply: Annotated[
        list[Path] | None, Option(metavar="FILE", help="With --resume: a reply for manual.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a task's kernel faster, and prove it."""
    given = {
        **{"model": model, "base_url": base_url, "evaluator": evaluator},
        **{"rounds": rounds, "width": width, "patience": patience},
        **{"max_minutes": max_minutes, "max_tokens": max_tokens, "max_dollars": max_dollars},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout},
        **{"tune": False if no_tune else None, "out": out},
    }
    with command(as_json) as console:
        _require_one_run(task, out, resume, reply)
        from flopsmith.graph import driver
        from flopsmith.report.progress import Progress
        from flopsmith.report.summary import show_summary

        if resume:
            cast, folder = driver.reopen(resume, given, [_read_reply(each) for each in reply or []])
        else:
            cast, folder = driver.begin(task or "", given)
        go_on = f"Go on with: flopsmith run --resume {shlex.quote(str(folder.path))}"
        with Progress(console) as progress:
            on_interrupt(lambda: _interrupted(go_on, console.is_terminal))
            try:
                result = driver.drive(cast, folder, progress.show)
            except EnvironmentFault as fault:
                if (folder.path / "result.json").exists():
                    raise EnvironmentFault(f"{fault}\n{go_on}") from fault
                raise
        show_summary(result, folder.path, console)
        if as_json:
            print(result.model_dump_json(indent=2, ensure_ascii=True))
    if result.status == "waiting":
        raise typer.Exit(WAITING)


def _require_one_run(
    task: str | None, out: Path | None, resume: Path | None, reply: list[Path] | None
) -> None:
    if resume is None and reply:
        raise UsageError("--reply answers a run that is waiting. Name it with --resume DIR.")
    if resume is None and task is None:
        from flopsmith.judge.sources import built_in_tasks

        known = ", ".join(built_in_tasks())
        raise UsageError(f"Give --task (a folder, or one of: {known}), or --resume DIR.")
    if resume and (task or out):
        raise UsageError("A resumed run keeps its task and its folder. Leave out --task and --out.")


def _read_reply(path: Path) -> str:
    from flopsmith.judge.sources import read_text

    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Save the model's whole answer in it.")
    return text


def _interrupted(go_on: str, hid_cursor: bool) -> None:
    show_cursor = "\x1b[?25h" if hid_cursor else ""
    print(f"{show_cursor}\nInterrupted. {go_on}", file=sys.stderr, flush=True)
