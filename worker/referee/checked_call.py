"""One checked call of a kernel."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from flopsmith.protocol.runner import Call, CallReport, Transform
from flopsmith.worker.referee.inputs import Case
from flopsmith.worker.referee.oracle import OriginalFailed, expect
from flopsmith.worker.referee.rules import require_sound
from flopsmith.worker.referee.runners import Runner
from flopsmith.worker.referee.steadiness import judge_example_floats, require_repeatable
from flopsmith.worker.runtime.compare import Error, Inexact
from flopsmith.worker.runtime.expected import POOLS, Draw, Expected, as_tensors, judge_draws, nudge
from flopsmith.worker.task import Task, has_example_floats
from flopsmith.worker.tensors import Arguments, map_tensors
from flopsmith.worker.timed_calls import free_spare_memory
from flopsmith.worker.transforms import transformed

MOST_DRAWS = 3
"""For one call, while the original fails on the inputs."""
_SAMPLES = 2**16
_NEARBY_RUNS = 8

_Alterations = Callable[[Task, Arguments], Iterator[tuple[str, Transform]]]
RuleCheck = Callable[[CallReport, Expected], None]


def fresh_inputs(task: Task, case: Case, device: str) -> Arguments:
    return task.draw(case.shape, secrets.randbits(63), device)


@dataclass(frozen=True)
class CheckedCall:
    """Inputs at one shape, and the circumstances in which a kernel is to get them."""

    task: Task
    device: str
    case: Case
    arguments: Arguments
    transform: Transform = field(default_factory=list)
    circumstance: str = ""
    same_address: bool = False
    scrambled: bool = False
    sampled: bool = False
    """Only a sample of each result comes back: whole BENCH outputs are slow to move."""
    nudged: bool = False
    """Interpreting an original twice is slow, so with no GPU that waits until it is needed."""
    lean: bool = False
    """For a start in eager PyTorch, whose intermediates would fill the card if they were kept."""

    def __str__(self) -> str:
        return f"At {self.case}" + (f", {self.circumstance}" if self.circumstance else "")

    @cached_property
    def expected(self) -> Expected:
        expected = expect(self.task, self._inputs, self._knows_own_error)
        free_spare_memory()
        return expected

    @property
    def _inputs(self) -> Arguments:
        return transformed(self.arguments, self.transform)

    @property
    def _knows_own_error(self) -> bool:
        return self.nudged or self.device == "cuda" or self.task.run_original is None

    def altered(self, alterations: _Alterations) -> Iterator["CheckedCall"]:
        """This call on each altered input for which the reference has a finite result."""
        for phrase, transform in alterations(self.task, self.arguments):
            call = replace(self, transform=transform, circumstance=phrase)
            try:
                counts = call.expected.finite
            except (OriginalFailed, torch.OutOfMemoryError):
                counts = False
            if counts:
                yield call

    def make(self, runner: Runner, rules: RuleCheck) -> tuple[Error, CallReport]:
        """Has the runner make the call, and judges its results. Raises `Refused`."""
        large = any(one.reference.numel() > _SAMPLES for one in self.expected.standards)
        sampling = (secrets.randbits(62), _SAMPLES) if self.sampled and large else None
        results, report = self._call(runner, rules, sampling)
        if sampling:
            try:
                return self.expected.sampled(*sampling).judge(results), report
            except Inexact:
                if not (self.task.has_large_weights or self.task.is_region):
                    raise
                # Most of a table's gradient is zero, so a sample may have too little for a scale.
                return replace(self, sampled=False).make(runner, rules)
        if not self._knows_own_error:
            try:
                return self.expected.judge(results), report
            except Inexact:
                require_repeatable(self.task, self._inputs, self.expected)
                return replace(self, nudged=True).make(runner, rules)
        if has_example_floats(self.case.shape):  # Another draw would have the same ones.
            return judge_example_floats(self.task, self.arguments, self.expected, results), report
        # So many draws at a BENCH shape might not fit the card.
        pools = POOLS[:1] if self.case.kind == "BENCH" else POOLS
        first = self._knowing_nearby(results) if self.task.is_region else self.expected, results
        return judge_draws(first, lambda: self._draw_again(runner, rules), pools), report

    def _knowing_nearby(self, results: list[Tensor]) -> Expected:
        """In a layer a few roundings can make most of the error, as where a softmax is peaked.

        The reference's own error is then a matter of luck, and one run may understate it by far.
        """
        expected = self.expected.given(results)
        for _ in range(_NEARBY_RUNS):
            with suppress(Inexact):
                expected.judge(results)
                break
            with suppress(OriginalFailed):
                nearby = expect(self.task, map_tensors(nudge, self._inputs))
                expected = expected.knowing(nearby) if nearby.has_float64 else expected
        return expected

    def results(self, runner: Runner) -> list[Tensor]:
        """What the runner gives, unjudged."""
        return self._call(runner, lambda report, expected: None)[0]

    def _call(
        self, runner: Runner, rules: RuleCheck, sampling: tuple[int, int] | None = None
    ) -> tuple[list[Tensor], CallReport]:
        is_timed = self.case.kind == "BENCH" and not self.case.results_only
        # Each call takes the last one's place, or a runner would hold the weights for every shape.
        key = "checked" if self.task.has_large_weights and not is_timed else self.case.key
        runner.stage(key, self.arguments)
        mutated = self.expected.mutated
        call = Call(key, self.transform, mutated, self.scrambled, self.same_address, sampling)
        # An autotuner would compile and time all its configs anew at every shape. Where nothing is
        # timed it takes the first, and at hidden shapes the one least like that.
        config = int(self.case.is_hidden) if self.device == "cuda" and not is_timed else None
        report = runner.ask(replace(call, lean=self.lean, config=config))
        rules(report, self.expected)
        names = self.task.tensor_names(self.arguments)
        require_sound(report, self.expected, names, has_callers=self.task.original is not None)
        floats = [] if sampling else as_tensors(report.floats)
        return [*runner.read(report.results), *floats], report

    def _draw_again(self, runner: Runner, rules: RuleCheck) -> Draw:
        for _ in range(MOST_DRAWS):
            arguments = fresh_inputs(self.task, self.case, self.device)
            call = replace(self, arguments=arguments, same_address=False)
            with suppress(OriginalFailed):
                if call.expected:
                    break
        return call.expected, call._call(runner, rules)[0]
