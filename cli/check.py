"""`flopsmith check`."""

from flopsmith.cli.command import Command, Kernel, Task, command
from flopsmith.cli.output import REFUSED
from flopsmith.store.settings import OF_THE_JUDGE, OF_THE_TASK, Settings


@command(*OF_THE_TASK, "objective", "max_memory", *OF_THE_JUDGE)
def check(cli: Command, task: Task, kernel: Kernel = None) -> int:
    """Give one verdict: is this kernel right, and how fast is it?"""
    from flopsmith.graph.judges import one_shot_check, starts_from_eager
    from flopsmith.report.terminal import show_judge, show_verdict

    settings = Settings.of(cli.given)
    with one_shot_check(task, kernel, settings, cli.judges) as asked:
        show_judge(asked.judge, cli.judges.isolation(settings), cli.console)
        verdict = asked.verdict()
        if not cli.answer(verdict):
            over_eager = verdict.speed is not None and starts_from_eager(asked.judge)
            show_verdict(verdict, asked.source, cli.console, over_eager)
    return REFUSED if verdict.failure else 0
