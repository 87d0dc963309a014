"""`flopsmith profile`."""

import typer

from flopsmith.cli import options
from flopsmith.cli.output import REFUSED, command


def profile(
    task: options.Task,
    kernel: options.Kernel = None,
    example: options.Example = None,
    shape: options.Shape = None,
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Say why a kernel is not at the card's limit, and what would get it there."""
    from flopsmith.graph.single import Subject
    from flopsmith.judge.verdict import Verdict
    from flopsmith.protocol.failures import Failure
    from flopsmith.report.profile import show_profile
    from flopsmith.report.verdict import show_subject, show_verdict

    settings = {
        **{"example": example, "shape": shape},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout},
    }
    with command(as_json) as console, Subject(task, kernel, settings) as subject:
        show_subject(subject.task, subject.device, subject.isolation, console)
        found = subject.profile()
        answer = Verdict.refusal(found) if isinstance(found, Failure) else found
        if as_json:
            print(answer.model_dump_json(indent=2, ensure_ascii=True))
        elif isinstance(answer, Verdict):
            show_verdict(answer, subject.source, console)
        else:
            show_profile(answer, console)
    if isinstance(found, Failure):
        raise typer.Exit(REFUSED)
