"""`flopsmith check`."""

import typer

from flopsmith.cli import options
from flopsmith.cli.output import REFUSED, command


def check(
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
    """Give one verdict: is this kernel right, and how fast is it?"""
    from flopsmith.graph.single import Subject
    from flopsmith.report.verdict import show_subject, show_verdict

    settings = {
        **{"example": example, "shape": shape},
        **{"target": target, "sandbox": sandbox, "python": python, "timeout": timeout},
    }
    with command(as_json) as console, Subject(task, kernel, settings) as subject:
        show_subject(subject.task, subject.device, subject.isolation, console)
        verdict = subject.verdict()
        if as_json:
            print(verdict.model_dump_json(indent=2, ensure_ascii=True))
        else:
            over_eager = verdict.speed is not None and subject.starts_from_eager()
            show_verdict(verdict, subject.source, console, over_eager)
    if verdict.failure:
        raise typer.Exit(REFUSED)
