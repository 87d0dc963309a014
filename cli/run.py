"""`flopsmith run`, and what `flopsmith translate` shares with it."""

from contextlib import ExitStack
from pathlib import Path

from flopsmith.cli.command import Command, Replies, Resume, RunTask, command
from flopsmith.cli.output import REFUSED, WAITING, ending_at_once
from flopsmith.files import expanded
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.store import settings
from flopsmith.store.settings import Given, Settings

OF_ANY_RUN = (
    *(*settings.OF_THE_TASK, *settings.OF_THE_MODELS),
    *(*settings.OF_THE_BUDGET, *settings.OF_THE_JUDGE, "hint", "out"),
)


@command(
    *(*OF_ANY_RUN, *settings.OF_THE_SEARCH, "objective", "max_memory"),
    *("kernel", "translate", "torch_compile"),
)
def run(cli: Command, task: RunTask = None, resume: Resume = None, reply: Replies = None) -> int:
    """Make a task's kernel faster, and prove it."""
    return begin_or_resume(cli, cli.given, task, resume, reply or [])


def begin_or_resume(
    cli: Command, given: Given, task: str | None, resume: Path | None, reply_files: list[Path]
) -> int:
    """Shows a run from its start to its summary, and returns the exit code."""
    from flopsmith.store import trust

    if resume:
        _require_same_run(resume := expanded(resume).absolute(), task, given)
    elif reply_files:
        raise UsageError("--reply answers a run that is waiting. Name it with --resume DIR.")
    chosen = trust.trusted_settings(resume, given) if resume else given
    cli.judges.start_worker(Settings.without_models(chosen))

    from flopsmith.graph import standalone
    from flopsmith.report.terminal import Progress, resume_command, show_summary
    from flopsmith.store.replies import read_manual_reply
    from flopsmith.store.run_folder import RESULT

    with Progress(cli.console) as progress, ExitStack() as stack:
        if resume:
            replies = [read_manual_reply(file, resume) for file in reply_files]
            accepts_code = trust.accepts_any_code(given)
            opening = standalone.resume(
                resume, given, cli.judges, progress.show, replies, accepts_code
            )
            run = stack.enter_context(opening)
        else:
            run = stack.enter_context(standalone.begin(task, given, cli.judges, progress.show))
        go_on = f"Go on with: {resume_command(run.folder.path)}"
        try:
            with ending_at_once(f"Interrupted. {go_on}", cli.as_json):
                result = standalone.drive(run)
        except EnvironmentFault as fault:
            if (run.folder.path / RESULT).exists():
                raise EnvironmentFault(f"{fault}\n{go_on}") from fault
            raise
    show_summary(result, run.folder.path, run.settings.optimize, cli.console)
    cli.answer(result)
    if result.status == "waiting":
        return WAITING
    return 0 if run.settings.optimize or result.translation else REFUSED


def _require_same_run(run: Path, task: str | None, given: Given) -> None:
    """Refuses flags that would change a resumed run's folder, shapes or task."""
    from flopsmith.formats.registry import read_task
    from flopsmith.store.run_folder import read_plain_run

    if (out := given["out"]) and expanded(out).resolve() != run.resolve():
        raise UsageError("A resumed run stays in its folder. Leave out --out.")
    if given["shape"] or (given["example"] and task is None):
        raise UsageError("A resumed run keeps its shapes. Leave out --example and --shape.")
    if given["kernel"]:
        raise UsageError(
            "--kernel is the first attempt of a new run. Give --task, and no --resume."
        )
    for name in ("mode", "max_memory", "objective"):
        if given.get(name) and given[name] != (kept := getattr(read_plain_run(run).task, name)):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(
                f"A resumed run keeps its {flag}, {kept}. Leave out {flag}, or judge its replies "
                f"again with --model replay:{run} in place of --resume."
            )
    if task is not None:
        named, own = read_task(task, given["example"], (), given["mode"]), read_plain_run(run).task
        if named.start != own.start or not named.files.items() <= own.files.items():
            raise UsageError(f"A resumed run keeps its copy of {own.name}. Leave out --task.")
