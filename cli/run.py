"""`flopsmith run`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flopsmith.cli import options
from flopsmith.cli.output import WAITING, command, ending_at_once
from flopsmith.worker.errors import EnvironmentFault, UsageError

_MODEL_HELP = (
    "A model at an OpenAI-compatible endpoint, or builtin (the tuner alone), manual or "
    "replay:RUN. Default: FLOPSMITH_MODEL; else, with OPENAI_API_KEY, an OpenAI model; "
    "else builtin."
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
    patience: Annotated[int | None, Option(help="Idle rounds that end it. Default: 4.")] = None,
    max_minutes: Annotated[float | None, Option(help="Time budget. Default: 60.")] = None,
    max_tokens: Annotated[int | None, Option(help="Token budget. Default: 1,000,000.")] = None,
    max_dollars: Annotated[float | None, Option(help="Cost budget. Default: 5.")] = None,
    tune: Annotated[bool | None, Option(help="Search parameters. Default: yes.")] = None,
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
        **{"tune": tune, "out": out},
    }
    with command(as_json) as console:
        _require_one_run(task, out, resume, reply)
        from flopsmith.graph import driver
        from flopsmith.graph.store.folder import RESULT
        from flopsmith.report.progress import Progress
        from flopsmith.report.summary import resume_command, show_summary

        if resume:
            cast, folder = driver.reopen(resume, given, [_read_reply(each) for each in reply or []])
        else:
            cast, folder = driver.begin(task, given)
        go_on = f"Go on with: {resume_command(folder.path)}"
        with Progress(console) as progress, ending_at_once(f"Interrupted. {go_on}", as_json):
            try:
                result = driver.drive(cast, folder, progress.show)
            except EnvironmentFault as fault:
                if (folder.path / RESULT).exists():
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
    if resume is None:
        return
    if out and out.expanduser().resolve() != resume.expanduser().resolve():
        raise UsageError("A resumed run stays in its folder. Leave out --out.")
    if task is not None:
        from flopsmith.graph.store.folder import read_manifest
        from flopsmith.judge.sources import read_task

        if read_task(task) != (own := read_manifest(resume.expanduser()).task):
            raise UsageError(f"A resumed run keeps its copy of {own.name}. Leave out --task.")


def _read_reply(path: Path) -> str:
    from flopsmith.judge.sources import read_text

    text = read_text(path.expanduser())
    if not text.strip():
        raise UsageError(f"{path} is empty. Save the model's whole answer in it.")
    return text
