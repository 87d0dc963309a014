"""`flopsmith accelerate`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from flopsmith.cli.command import Command, Jobs, Replies, ReplyFolder, Resume, command
from flopsmith.cli.output import WAITING, ending_at_once
from flopsmith.files import expanded
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.store.settings import OF_A_MODEL

if TYPE_CHECKING:
    from flopsmith.store.model_folder import ModelFolder


@command(*OF_A_MODEL)
def accelerate(
    cli: Command,
    app: Annotated[
        str | None, Argument(metavar="APP.py", help="A script that defines build() and step().")
    ] = None,
    jobs: Jobs = None,
    resume: Resume = None,
    reply: Replies = None,
    replies: ReplyFolder = None,
) -> int:
    """Make a whole model faster than PyTorch's best setting does, and prove it."""
    from flopsmith.store import trust
    from flopsmith.store.model_folder import ModelFolder

    out = cli.given.pop("out")
    if resume and out and expanded(out).resolve() != expanded(resume).resolve():
        raise UsageError("A resumed acceleration stays in its folder. Leave out --out.")
    if (reply or replies) and not resume:
        raise UsageError("Replies answer a folder that is waiting. Name it with --resume DIR.")
    if resume:
        folder = ModelFolder.resumed(resume, app, cli.given, trust.accepts_any_code(cli.given))
    else:
        folder = ModelFolder.new(out, app, cli.given)
    answers = _answers(folder, reply or [], replies)

    from flopsmith.graph.model.context import accelerating
    from flopsmith.graph.model.wiring import drive
    from flopsmith.report.acceleration import show_event, show_summary
    from flopsmith.report.terminal import resume_command
    from flopsmith.store.run_folder import JOURNAL

    go_on = f"Go on with: {resume_command(folder.path, 'accelerate')}"
    with accelerating(folder, cli.judges, partial(show_event, cli.console)) as work:
        work.replies, work.jobs = answers, jobs
        try:
            with ending_at_once(f"Interrupted. {go_on}", cli.as_json):
                result = drive(work)
        except EnvironmentFault as fault:
            if (folder.path / JOURNAL).exists():
                raise EnvironmentFault(f"{fault}\n{go_on}") from fault
            raise
    show_summary(result, folder.path, cli.console)
    cli.answer(result)
    return WAITING if result.status == "waiting" else 0


def _answers(folder: "ModelFolder", files: list[Path], named: Path | None) -> dict[str, list[str]]:
    """Manual replies by region. `files` answer the waiting prompts in order."""
    if files and named:
        raise UsageError("Give --reply for each prompt, or --replies once, and not both.")
    if len(files) > len(waiting := folder.waiting_prompts()):
        raise UsageError(
            f"--reply is given {len(files)} time{'s' * (len(files) > 1)}, but {folder.path} waits "
            f"for {len(waiting) or 'none'}. Use --resume alone to see where it stands."
        )
    return (
        folder.read_replies(named)
        if named
        else folder.replies_in(dict(zip(waiting, files, strict=False)))
    )
