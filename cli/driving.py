"""What `run` and `translate` share: start or resume a run, show it, and give the exit code."""

from pathlib import Path
from typing import Any

import typer

from flopsmith.cli.output import REFUSED, WAITING, command, ending_at_once
from flopsmith.files import expanded
from flopsmith.protocol.errors import EnvironmentFault, UsageError


def drive(
    task: str | None,
    kernel: Path | None,
    given: dict[str, Any],
    resume: Path | None,
    reply: list[Path] | None,
    as_json: bool,
) -> None:
    with command(as_json) as console:
        _require_one_run(task, kernel, given, resume, reply)
        from flopsmith.graph import driver
        from flopsmith.graph.resuming import reopen
        from flopsmith.graph.trust import UNISOLATED
        from flopsmith.report.progress import Progress
        from flopsmith.report.summary import resume_command, show_summary
        from flopsmith.store.folder import RESULT

        if resume:
            replies = [_read_reply(path) for path in reply or []]
            cast, folder = reopen(resume, given, replies, given["sandbox"] == UNISOLATED)
        else:
            cast, folder = driver.begin(task, given, kernel)
        go_on = f"Go on with: {resume_command(folder.path)}"
        with Progress(console) as progress, ending_at_once(f"Interrupted. {go_on}", as_json):
            try:
                result = driver.drive(cast, folder, progress.show)
            except EnvironmentFault as fault:
                if (folder.path / RESULT).exists():
                    raise EnvironmentFault(f"{fault}\n{go_on}") from fault
                raise
        show_summary(result, folder.path, cast.settings.optimize, console)
        if as_json:
            print(result.model_dump_json(indent=2, ensure_ascii=True))
    if result.status == "waiting":
        raise typer.Exit(WAITING)
    if not cast.settings.optimize and result.translation is None:
        raise typer.Exit(REFUSED)


def _require_one_run(
    task: str | None,
    kernel: Path | None,
    given: dict[str, Any],
    resume: Path | None,
    reply: list[Path] | None,
) -> None:
    if kernel and (resume or task is None):
        raise UsageError("--kernel starts a new translation. Give --task with it, and no --resume.")
    if resume is None and reply:
        raise UsageError("--reply answers a run that is waiting. Name it with --resume DIR.")
    if resume is None:
        return
    if (out := given["out"]) and expanded(out).resolve() != expanded(resume).resolve():
        raise UsageError("A resumed run stays in its folder. Leave out --out.")
    if given["shape"] or (given["example"] and task is None):
        raise UsageError("A resumed run keeps its shapes. Leave out --example and --shape.")
    if task is not None:
        from flopsmith.formats.registry import read_task
        from flopsmith.store.folder import read_manifest

        named, own = read_task(task, given["example"]), read_manifest(expanded(resume)).task
        if named.start != own.start or not named.files.items() <= own.files.items():
            raise UsageError(f"A resumed run keeps its copy of {own.name}. Leave out --task.")


def _read_reply(path: Path) -> str:
    from flopsmith.formats.registry import read_text

    text = read_text(expanded(path))
    if not text.strip():
        raise UsageError(f"{path} is empty. Save the model's whole answer in it.")
    return text
