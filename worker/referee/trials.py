"""Makes one varied call of the original and of a candidate, and says what it showed."""

import secrets
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.runner import NAN_AS_INTEGER, Call, Execution, Follow
from flopsmith.worker.arena import outline
from flopsmith.worker.referee.inputs import stays_inside
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.oracle import OriginalFailed, OriginalRunner, expect
from flopsmith.worker.referee.rules import require_sound
from flopsmith.worker.referee.runners import DryRuns, Kernel
from flopsmith.worker.referee.steadiness import is_emptied
from flopsmith.worker.runtime.compare import Inexact
from flopsmith.worker.runtime.expected import Expected, as_tensors
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.variations import judging
from flopsmith.worker.variations.sentinels import TestedIntegers
from flopsmith.worker.variations.variation import MOST_ELEMENTS, Variation

STEPS_A_CALL = 12_000
"""Of the interpreter, which makes about 30,000 in a second."""
_CANDIDATES_SHARE = 3
_STEPS_OF_OVERHEAD = 400
_CALL_SECONDS = 30
_REDRAWS, _FAILING_REDRAWS = 3, 2
_KEY = "varied"


@dataclass(frozen=True)
class Trial:
    outcome: Literal["passed", "failed", "unsupported", "too slow", "cannot interpret", "skipped"]
    """The original does not take an "unsupported" call."""
    seed: int = 0
    refusal: Refused | None = None
    expected: Expected | None = None
    original: Execution = field(default_factory=Execution)
    candidate: Execution = field(default_factory=Execution)

    @property
    def steps(self) -> int:
        return self.original.steps + self.candidate.steps


class _LeftOut(Exception):
    def __init__(self, outcome: Literal["unsupported", "too slow", "cannot interpret"]) -> None:
        self.outcome = outcome


class Trials:
    """Both run in the interpreter, which sees every access, even where there is a GPU."""

    def __init__(
        self, task: Task, original: OriginalRunner | None, candidate: Kernel, dry_runs: DryRuns
    ) -> None:
        """`original` is None for plain PyTorch, which runs in this process."""
        self._task, self._original, self._candidate = task, original, candidate
        self._dry_runs = dry_runs
        self._lease: GpuLease | None = None
        self._calls = 0
        self.kernels: set[str] = set()
        """Those of the candidate that have run."""
        self.steps = 0
        """In all. They stand for time, without making a verdict depend on the machine's load."""

    @property
    def on_gpu(self) -> bool:
        return self._lease is not None

    def move_to_gpu(self, candidate: Kernel, lease: GpuLease) -> None:
        """For a candidate that has no interpreter. Only its values are then seen."""
        self._candidate, self._lease = candidate, lease

    def attempt(self, variation: Variation, base: Trial | None) -> Trial:
        """One call, on new random data. `base` is the trial of the call that was varied."""
        seed = secrets.randbelow(10_000)
        try:
            arguments = self._made(variation, seed)
            expected, original = self._expect(arguments, variation.effort)
            if _is_degenerate(arguments, expected) or not _counts(
                variation, expected, original, base
            ):
                return Trial("unsupported")
            trial = Trial("passed", seed, None, expected, original)
            try:
                return replace(trial, candidate=self._check(variation, arguments, trial, base))
            except Refused as refusal:
                return replace(trial, outcome="failed", refusal=refusal)
        except _LeftOut as left_out:
            return Trial(left_out.outcome)

    def confirmed(self, variation: Variation, base: Trial | None) -> Trial:
        """A failure stands only if it repeats, and the original has one answer for the call."""
        trial = self.attempt(variation, base)
        if trial.outcome != "failed":
            return trial
        if not self._original_is_steady(variation, trial):
            return Trial("unsupported")
        failures = 0
        for left in range(_REDRAWS - 1, -1, -1):
            again = self.attempt(variation, base)
            failures += again.outcome == "failed"
            if failures == _FAILING_REDRAWS:
                return trial
            if failures + left < _FAILING_REDRAWS:
                break
        return again if again.outcome != "failed" else Trial("unsupported")

    def original_compiles(self, variation: Variation) -> bool:
        """The interpreter takes some calls that no GPU would."""
        source = self._original and self._original.kernel.source
        return not source or self._compile_failure(source, variation.call.made(0)) is None

    def compile_candidate(self, variation: Variation) -> Future[DryRun]:
        return self._compile(self._candidate.source, variation.call.made(0))

    def _made(self, variation: Variation, seed: int) -> Arguments:
        if variation.call.elements > MOST_ELEMENTS:
            raise _LeftOut("too slow")
        try:
            arguments = variation.call.made(seed)
        except (RuntimeError, IndexError, ValueError) as error:  # Such as an edit of no elements.
            raise _LeftOut("unsupported") from error
        names, tensors = self._task.tensor_names(arguments), tensors_in(arguments)
        edited = {path[1] for path, tensor in variation.call.inputs.items() if tensor.edits}
        for name, tensor in zip(names, tensors, strict=True):
            if name in edited & self._task.domains.keys():
                numbers = tensor[~tensor.isnan()]
                if len(numbers) and not stays_inside(self._task, name, numbers):
                    raise _LeftOut("unsupported")
        return arguments

    def _expect(
        self, arguments: Arguments, effort: int, own_error: bool = False, backwards: bool = False
    ) -> tuple[Expected, Execution]:
        self.steps += _STEPS_OF_OVERHEAD
        task, original = self._task, self._original
        try:
            if original is None:
                with TestedIntegers(tensors_in(arguments)) as tests:
                    expected = expect(task, arguments, own_error)
                if tests.races:
                    raise _LeftOut("unsupported")
                return expected, Execution(tested=sorted(tests.found))
            run = partial(original.run, config=0, follow=Follow(effort * STEPS_A_CALL, backwards))
            expected = expect(replace(task, run_original=run), arguments, own_error)
        except OriginalFailed as failure:
            raise _LeftOut(_why_not(failure.__cause__) or "unsupported") from failure
        self.steps += original.execution.steps
        return expected, original.execution

    def _check(
        self, variation: Variation, arguments: Arguments, trial: Trial, base: Trial | None
    ) -> Execution:
        """Raises `Refused`."""
        execution = self._compare(variation, arguments, trial, base, backwards=False)
        if execution.lost_update is not None:
            raise Refused(
                "race",
                "several programs read and then write the same element, without an atomic. On a "
                "GPU they run at once, and updates are lost",
                execution.lost_update or None,
            )
        if execution.order_may_matter:
            try:
                self._compare(variation, arguments, trial, base, backwards=True)
            except _LeftOut:  # A program waits for an earlier one.
                pass
            except Refused as refusal:
                message = "its result depends on the order in which programs run. In falling order"
                raise Refused("race", f"{message}, {refusal.message}", refusal.line) from None
        return execution

    def _compare(
        self,
        variation: Variation,
        arguments: Arguments,
        trial: Trial,
        base: Trial | None,
        backwards: bool,
    ) -> Execution:
        expected, usual = trial.expected, base and base.expected
        assert expected
        follow = Follow(_CANDIDATES_SHARE * variation.effort * STEPS_A_CALL, backwards)
        self._calls += not backwards  # An autotuner might choose any config, so each has its turn.
        request = Call(_KEY, [], expected.mutated, config=self._calls, follow=follow)
        with self._lease.held("shared") if self._lease else nullcontext():
            try:
                self._candidate.allow(_CALL_SECONDS)
                runner = self._candidate.runner
                runner.stage(_KEY, arguments)
                report = runner.ask(replace(request, follow=None) if self._lease else request)
            except Refused as refusal:
                raise self._explained(refusal, arguments) from None
        self.steps += _STEPS_OF_OVERHEAD + report.execution.steps
        self.kernels.update(report.kernels)
        require_sound(report, expected, self._task.tensor_names(arguments), has_callers=True)
        results = [*runner.read(report.results, "cpu"), *as_tensors(report.floats)]
        try:
            judging.judge(variation, expected, results, usual or expected)
        except Inexact:
            with_own_error, _ = self._expect(arguments, variation.effort, own_error=True)
            judging.judge(variation, with_own_error, results, usual or expected)
        except Refused as refusal:
            if not (line := report.execution.converts_nan):
                raise
            hint = f"It casts a NaN to an integer, which is undefined and shows as {NAN_AS_INTEGER}"
            raise Refused(refusal.code, f"{refusal.message} {hint}", line) from None
        return report.execution

    def _explained(self, refusal: Refused, arguments: Arguments) -> Exception:
        if self._lease:
            self._candidate.recover(refusal)
        if refusal.code == "not_runnable":  # The compiler says whether the interpreter is at fault.
            failure = self._compile_failure(self._candidate.source, arguments)
            return failure or _LeftOut("cannot interpret")
        if refusal.message.startswith("AssertionError"):  # Triton checks types with `assert`.
            return self._compile_failure(self._candidate.source, arguments) or refusal
        return _LeftOut(outcome) if (outcome := _why_not(refusal)) else refusal

    def _compile(self, source: str, arguments: Arguments) -> Future[DryRun]:
        folder, inputs = self._candidate.folder, [outline(arguments)]
        return self._dry_runs.start(source, inputs, folder, _CALL_SECONDS, count=False)

    def _compile_failure(self, source: str, arguments: Arguments) -> Refused | None:
        failure = self._compile(source, arguments).result().failure
        return Refused.of(failure) if failure and failure.kind == "compile" else None

    def _original_is_steady(self, variation: Variation, trial: Trial) -> bool:
        """Whether it gives the same with its programs in falling order, and on the call's twin."""
        arguments, twin = variation.call.made(trial.seed), variation.twin
        try:
            expected, _ = self._expect(arguments, variation.effort, own_error=True)
            again, _ = self._expect(arguments, variation.effort, backwards=True)
        except _LeftOut as left_out:
            return left_out.outcome != "unsupported"
        if not judging.repeats(variation, expected, again):
            return False
        if twin is None:
            return True
        try:
            other, _ = self._expect(twin.call.made(trial.seed), variation.effort)
        except _LeftOut:
            return twin.may_be_refused
        return judging.agree(expected, other, twin.factors)


def _why_not(error: BaseException | None) -> Literal["too slow", "cannot interpret"] | None:
    if not isinstance(error, Refused):
        return None
    if error.code == "not_runnable":
        return "cannot interpret"
    return "too slow" if error.kind == "timeout" else None


def _is_degenerate(arguments: Arguments, expected: Expected) -> bool:
    """Whether the original gave nothing, or resized its `out=`, as PyTorch does."""
    inputs, results = tensors_in(arguments), [one.reference for one in expected.standards]
    changed = zip(reversed(expected.mutated), reversed(results), strict=False)
    return is_emptied(inputs, results) or any(inputs[at].shape != now.shape for at, now in changed)


def _counts(
    variation: Variation, expected: Expected, execution: Execution, base: Trial | None
) -> bool:
    if execution.lost_update is not None:
        return False
    usual = base and base.expected
    if variation.non_finite == "overflow" and usual and judging.overflows(expected, usual):
        return False
    had_nan = bool(usual and judging.has_nan(usual))
    must_be_whole = variation.is_structural or variation.non_finite == "absorbed"
    if must_be_whole and judging.has_nan(expected) and not had_nan:
        return False
    is_compared = variation.is_structural and base is not None
    return not (is_compared and base and set(execution.cut_short) - {*base.original.cut_short})
