"""All the untimed calls that decide whether a candidate is correct."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from flopsmith.protocol.errors import Disturbed, is_out_of_memory
from flopsmith.protocol.failures import Note, Refused
from flopsmith.protocol.model import only_calls_original
from flopsmith.protocol.runner import CallReport
from flopsmith.worker.referee.acceptance import check_acceptance
from flopsmith.worker.referee.boundaries import boundary_cases
from flopsmith.worker.referee.checked_call import MOST_DRAWS, CheckedCall, RuleCheck
from flopsmith.worker.referee.inputs import Case, one_signed, scalings
from flopsmith.worker.referee.large_weights import CallBudget
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.referee.oracle import OriginalFailed
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.referee.training import backward_calls
from flopsmith.worker.runtime.call_objects import STATE
from flopsmith.worker.runtime.compare import Error
from flopsmith.worker.task import is_rare

_CALLS_AT_ONE_SHAPE = 16
_FIRST_ALTERED_CALLS = 2
"""A scrambled call and one at the same address, without which no kernel is called correct."""
_SLOW_CALL_SECONDS = 1.5
_SLOW_DESCRIBED_SECONDS = 0.1
"""A task made from the user's code has many more shapes and inputs to alter."""


class CorrectnessCheck:
    """The checks of one candidate. Each of the two steps raises `Refused` at the first fault."""

    def __init__(self, task: OpenTask, candidate: Kernel, seconds: float) -> None:
        self._task, self._candidate = task, candidate
        self._budget = CallBudget(task.definition, task.device, seconds)
        self._is_eager = task.definition.library_calls and candidate.source == task.start.source
        """The start of such a task may leave everything to PyTorch, as no candidate may."""
        self._is_the_reference = task.definition.is_original(candidate.source) or (
            self._is_eager and only_calls_original(candidate.source, task.definition.names)
        )
        """Only nondeterminism can fail such a candidate, and the plain calls catch that."""
        is_pytorch = task.definition.library_calls and task.definition.original is not None
        self.may_keep_pytorch = is_pytorch and not self._is_eager
        """Calls that are not timed may run the original's own operators, and launch nothing."""
        self.kernels: set[str] = set()
        """The Triton kernels that have run in a checked call."""
        self.error = Error()
        self.calls = 0
        self.seconds_of_calls = 0.0
        """Of those that have ended."""
        self.notes: list[Note] = []
        self.reports: dict[Case, CallReport] = {}
        """Of the last call at each shape."""
        self.on_constants: set[str] = set()
        """The operators that were seen at work on constants alone."""
        self.case = task.checks[0]
        """The shape of the latest call."""
        self._seconds: dict[Case, float] = {}
        self._dropped: set[Case] = set()
        self._by_pytorch: dict[Case, set[int]] = {}
        """The outputs that PyTorch made alone in every call at a shape, the altered ones too."""

    def make_plain_calls(self) -> None:
        """One call at each shape. These are cheap, and their faults have the clearest messages."""
        task = self._task
        _ = self._candidate.runner  # An error on import belongs to no shape.
        if task.not_run:
            raise Refused("not_runnable", task.not_run)
        hidden = [] if self._is_the_reference else task.hidden
        cases = task.checks_and(*hidden, *task.example_calls, *task.bench_inputs)
        self._make_all(map(task.call_at, cases), at_least=len(task.checks))
        if not (self._is_the_reference or self._budget.is_spent):
            boundaries, notes = boundary_cases(task, self._candidate.source)
            self.notes += notes
            self._make_all(map(task.call_at, boundaries))

    def make_altered_calls(self) -> None:
        """Calls on altered and scrambled inputs, at the same address, and many in a row."""
        if not self._is_the_reference:
            self._make_all(self._altered_calls(), at_least=_FIRST_ALTERED_CALLS)
            if not self._is_eager:
                self._require_own_work()
            self._require_acceptance()
            self._make_backward_calls()
        if self._budget.is_spent:
            unrun = {*self._task.hidden, *self._task.example_calls} - self.reports.keys()
            self.notes.append(self._budget.note(self.calls, len(unrun)))

    def _make_backward_calls(self) -> None:
        task = self._task
        cases = [
            case
            for case in (*task.checks, *task.hidden, *task.bench_inputs)
            if case in self.reports
        ]
        # A kernel may leave other shapes than those it is written for to PyTorch.
        served = [case for case in cases if self.reports[case].launches] or cases
        seconds = {case: self._seconds[case] for case in served}
        for call in backward_calls(task.definition, task.device, seconds):
            if not self._budget.allows_another():
                return
            self.case = call.case
            self._make_altered(call)

    def _make_all(self, calls: Iterable[CheckedCall], at_least: int = 0) -> None:
        """So many are made even if the time for large weights is spent."""
        for number, call in enumerate(calls):
            if call.case in self._dropped:
                continue
            if not self._budget.allows_another() and number >= at_least:
                return
            self.case = call.case
            if call.transform or call.scrambled:
                self._make_altered(call)
            else:
                self._make_on_some_draw(call)

    def _make_on_some_draw(self, call: CheckedCall) -> None:
        """Inputs that the original cannot take are drawn again, and in the end their shape goes."""
        for _ in range(MOST_DRAWS):
            if (cause := self._originals_failure(call)) is None:
                return
            _require_undisturbed(cause)
            text = f"A draw of inputs at {call.case}: the original cannot take it."
            self.notes.append(Note("dropped_shape", text))
            call = replace(call, arguments=self._task.inputs_at(call.case))
        assert cause
        if isinstance(cause, Refused) and not self._is_the_reference:
            cause = OriginalFailed(f"it disagrees with itself: {cause.message.rstrip('.')}")
        self.notes.append(self._task.drop(call.case, cause))
        self._dropped.add(call.case)

    def _originals_failure(self, call: CheckedCall) -> OriginalFailed | Refused | None:
        """Makes a call. A failure of the candidate alone is raised, and not returned."""
        try:
            self._make(call)
        except OriginalFailed as failure:
            return failure
        except Refused as refusal:
            # At its own CHECK shapes, a task folder's reference is right whatever the start does.
            start_counts = self._task.starts_from_original or call.case.is_hidden
            if _may_come_from_the_inputs(refusal):
                if refusal.kind != "mismatch":
                    self._candidate.recover(refusal)
                if self._is_the_reference:
                    return refusal.during(str(call))
                if start_counts and (also := self._task.failure_of_the_start(call)):
                    return also
            raise refusal.during(str(call)) from None
        return None

    def _require_acceptance(self) -> None:
        task = self._task
        for case in (*task.checks, *task.bench_inputs) if task.definition.accept else ():
            with suppress(OriginalFailed):
                if note := check_acceptance(task.call_at(case), self._candidate.runner):
                    self.notes += [note] * all(note.code != known.code for known in self.notes)

    def _require_own_work(self) -> None:
        # At the smallest shapes a copy of an input can be the answer, honestly.
        served = [case for case in self._task.checks if case in self._by_pytorch]
        largest = max(served or self._by_pytorch, key=lambda case: case.elements, default=None)
        for case, outputs in self._by_pytorch.items():
            # From plain PyTorch, a bias gradient, a whole pass or a cache's update may stay so.
            task, report = self._task.definition, self.reports[case]
            is_state = min(outputs, default=0) >= len(report.layouts) or STATE in report.structure
            may_leave_some = case.shape.get("gradients") or task.weights or is_state
            if task.library_calls and may_leave_some and len(outputs) < len(report.results):
                continue
            if outputs - case.by_pytorch and (case.kind != "CHECK" or case is largest):
                raise Refused(
                    "pytorch_result",
                    "PyTorch produces the result: its copies or operators make it from the "
                    "inputs, with no help from the candidate's kernels",
                ).during(f"At {case}")

    def _altered_calls(self) -> Iterator[CheckedCall]:
        task, definition = self._task, self._task.definition
        small = [case for case in (*task.checks, *task.hidden) if case in self.reports]
        # A start in plain PyTorch does not show what interpreting a kernel costs.
        seconds = self._seconds if definition.library_calls else {c: c.seconds for c in small}
        quickest = sorted(task.checks, key=lambda case: (is_rare(case.shape), seconds[case]))
        slow = _SLOW_DESCRIBED_SECONDS if definition.original else _SLOW_CALL_SECONDS
        skipped = 0
        for case in small:
            yield replace(task.call_at(case), scrambled=True)
            yield _at_same_address(task.call_at(case))
            if is_rare(case.shape):  # Negated, a mask value is no input that anyone gives.
                continue
            if task.device == "cuda" or seconds[case] < slow or case in quickest[:2]:
                yield from task.call_at(case).altered(scalings)
            else:
                skipped += 1
        if skipped:
            text = (
                f"Scaled and negated inputs were tried at {len(small) - skipped} of {len(small)} "
                "shapes, because the interpreter is slow."
            )
            self.notes.append(Note("slow_shapes", text))
        for case in quickest[:2]:
            if not is_rare(case.shape):
                yield from task.call_at(case).altered(one_signed)
        repeated = next((case for case in quickest if case in task.checks), task.checks[0])
        yield task.call_at(repeated)
        for _ in range(_CALLS_AT_ONE_SHAPE):
            yield _at_same_address(task.call_at(repeated))
        yield replace(task.call_at(repeated), scrambled=True)
        for case in task.bench_inputs:
            sampled = replace(task.call_at(case), sampled=True)
            yield replace(sampled, scrambled=True)
            yield from replace(sampled, same_address=True).altered(scalings)

    def _make(self, call: CheckedCall) -> None:
        rules = self._rules_at(call.case)
        call = self._task.as_the_starts(call) if self._is_eager else call
        is_altered = call.circumstance or call.scrambled
        if is_altered and call.device == "cuda" and call.task.has_large_weights:
            call = replace(call, sampled=call.sampled or call.task.mode == "training")
        began = time.monotonic()
        error, report = call.make(self._candidate.runner, rules)
        self._seconds.setdefault(call.case, seconds := time.monotonic() - began)
        self.seconds_of_calls += seconds
        self.error, self.calls = self.error.worst(error), self.calls + 1
        self.reports[call.case] = report
        self.on_constants.update(report.on_constants)
        self.kernels.update(report.kernels)
        if call.case.results_only or (
            self.may_keep_pytorch and not (report.launches or report.native)
        ):
            return
        outputs = set(report.by_pytorch)
        self._by_pytorch[call.case] = self._by_pytorch.get(call.case, outputs) & outputs

    def _rules_at(self, case: Case) -> RuleCheck:
        rules = self._task.rules
        if case in self._task.example_calls or case.results_only:
            # An edge case may return early or fall back to PyTorch, so only its results count.
            return lambda report, expected: None
        if self._is_eager or (self._is_the_reference and self._task.starts_from_original):
            return rules.learn
        if self.may_keep_pytorch and case.kind != "BENCH":
            return replace(rules, may_stay_in_pytorch=True).enforce
        start = case.report if self._task.starts_from_original else None
        launches_none = start and not (start.launches or start.native)
        return (replace(rules, launches=False) if launches_none else rules).enforce

    def _make_altered(self, call: CheckedCall) -> None:
        """An altered call does not count if the original or the starting kernel fails it too."""
        what = "Work done outside kernels" if call.scrambled else f"Calls {call.circumstance}"
        try:
            self._make(call)
        except OriginalFailed as failure:
            _require_undisturbed(failure)
            self.notes.append(Note("dropped_shape", f"{what}: the original fails at {call.case}."))
        except Refused as refusal:
            if refusal.code == "not_runnable":
                raise
            if not _may_come_from_the_inputs(refusal):
                raise refusal.during(str(call)) from None
            if refusal.kind != "mismatch":
                self._candidate.reset()
            if also := self._task.failure_of_the_start(call):
                _require_undisturbed(also)
                text = f"{what}: the starting kernel fails that check too."
                self.notes.append(Note("start_fails_too", text))
            elif call.scrambled:
                self._explain_scrambled(replace(call, scrambled=False))
            else:
                raise refusal.during(str(call)) from None

    def _explain_scrambled(self, in_the_open: CheckedCall) -> None:
        try:
            self._make(in_the_open)
        except Refused as refusal:
            raise refusal.during(str(in_the_open)) from None
        raise Refused(
            "unseen_work",
            "its result is right only if host code, another thread or a library can read the "
            "tensors outside the candidate's own launches, or it is right only some of the time",
        ).during(str(in_the_open))


def _may_come_from_the_inputs(refusal: Refused) -> bool:
    is_wrong_or_crashed = refusal.kind in ("mismatch", "runtime") and refusal.code != "not_runnable"
    return is_wrong_or_crashed or refusal.code == "out_of_bounds"


def _require_undisturbed(failure: OriginalFailed | Refused) -> None:
    """A candidate could take the GPU's memory or time, to have a check of its own dropped."""
    cause = failure if isinstance(failure, Refused) else failure.__cause__
    if isinstance(cause, Refused) and (cause.kind == "timeout" or is_out_of_memory(cause)):
        raise Disturbed(f"the original or the starting kernel could not run: {cause.message}")


def _at_same_address(call: CheckedCall) -> CheckedCall:
    return replace(call, same_address=True, circumstance="with new values at the same address")
