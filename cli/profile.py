"""`flopsmith profile`."""

from flopsmith.cli.command import Command, Kernel, Task, command
from flopsmith.cli.output import REFUSED
from flopsmith.protocol.failures import Failure
from flopsmith.store.settings import OF_THE_JUDGE, OF_THE_TASK, Settings


@command(*OF_THE_TASK, *OF_THE_JUDGE)
def profile(cli: Command, task: Task, kernel: Kernel = None) -> int:
    """Say why a kernel is not at the card's limit, and what would get it there."""
    from flopsmith.graph.judges import one_shot_check
    from flopsmith.judge.verdict import Verdict
    from flopsmith.report.terminal import show_judge, show_profile, show_verdict

    settings = Settings.of(cli.given)
    with one_shot_check(task, kernel, settings, cli.judges) as asked:
        show_judge(asked.judge, cli.judges.isolation(settings), cli.console)
        found = asked.profile()
    if isinstance(found, Failure):
        if not cli.answer(refusal := Verdict.refusal(found)):
            show_verdict(refusal, asked.source, cli.console)
        return REFUSED
    if not cli.answer(found):
        show_profile(found, cli.console)
    return 0
