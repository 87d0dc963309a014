"""A one-shot check that is opened at once, with a worker of its own."""

from contextlib import ExitStack, closing

from flopsmith.graph.judges import Judges, one_shot_check
from flopsmith.store.settings import Settings


class Subject(ExitStack):
    def __init__(self, task, kernel, given):
        super().__init__()
        with ExitStack() as on_failure:
            judges = on_failure.enter_context(closing(Judges()))
            check = one_shot_check(task, kernel, Settings.of(given), judges)
            asked = on_failure.enter_context(check)
            self.push(on_failure.pop_all())
        self.judge, self.source, self.verdict = asked.judge, asked.source, asked.verdict
