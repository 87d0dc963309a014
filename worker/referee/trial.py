"""One checked call of a kernel."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.referee.conduct import require_sound
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.referee.remote import Remote, well_formed
from flopsmith.worker.referee.shapes import Case
from flopsmith.worker.referee.steadiness import judge_example_floats
from flopsmith.worker.referee.variants import tensor_names
from flopsmith.worker.runtime.compare import Error, Inexact
from flopsmith.worker.runtime.expected import POOLS, Draw, Expected, judge_draws
from flopsmith.worker.task import Task, has_example_floats
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.wire import Message

_SAMPLES = 2**16

Rules = Callable[[Message, Expected], None]


def fresh_inputs(task: Task, case: Case, device: str) -> Arguments:
    return task.draw(case.shape, secrets.randbits(63), device)


@dataclass(frozen=True)
class Trial:
    task: Task
    device: str
    case: Case
    arguments: Arguments
    recipe: Recipe = field(default_factory=list)
    circumstance: str = ""
    same_address: bool = False
    veiled: bool = False
    sampled: bool = False
    """Only a sample of each result comes back: whole BENCH outputs are slow to move."""
    nudged: bool = False
    """Interpreting an original twice is slow, so with no GPU that waits until it is needed."""

    def __str__(self) -> str:
        return f"At {self.case}" + (f", {self.circumstance}" if self.circumstance else "")

    @cached_property
    def expected(self) -> Expected:
        nudged = self.nudged or self.device == "cuda"
        return expect(self.task, derive(self.arguments, self.recipe), nudged)

    def put(self, remote: Remote, rules: Rules) -> tuple[Error, Message]:
        """Raises `Refused`. Returns the error and what the runner saw."""
        large = any(each.reference.numel() > _SAMPLES for each in self.expected.standards)
        sampling = (secrets.randbits(62), _SAMPLES) if self.sampled and large else None
        results, seen = self._call(remote, rules, sampling)
        if sampling:
            return self.expected.sampled(*sampling).judge(results), seen
        if self.task.run_original and not (self.nudged or self.device == "cuda"):
            try:
                return self.expected.judge(results), seen
            except Inexact:
                return replace(self, nudged=True).put(remote, rules)
        if has_example_floats(self.case.shape):  # Another draw would have the same ones.
            return judge_example_floats(self.task, self.arguments, self.expected, results), seen
        # So many draws at a BENCH shape might not fit the card.
        pools = POOLS[:1] if self.case.kind == "BENCH" else POOLS
        first = self.expected, results
        return judge_draws(first, lambda: self._draw_again(remote, rules), pools), seen

    def _call(
        self, remote: Remote, rules: Rules, sampling: tuple[int, int] | None = None
    ) -> tuple[list[Tensor], Message]:
        remote.stage(self.case.key, self.arguments)
        seen = remote.ask(
            "call",
            key=self.case.key,
            recipe=self.recipe,
            mutated=self.expected.mutated,
            veiled=self.veiled,
            same_address=self.same_address,
            sampling=sampling,
        )
        with well_formed():
            rules(seen, self.expected)
            names = tensor_names(self.task, self.arguments)
            require_sound(seen, self.expected, names, has_callers=self.task.original is not None)
            return remote.read(seen["results"]), seen

    def _draw_again(self, remote: Remote, rules: Rules) -> Draw:
        arguments = fresh_inputs(self.task, self.case, self.device)
        trial = replace(self, arguments=arguments, same_address=False)
        return trial.expected, trial._call(remote, rules)[0]
