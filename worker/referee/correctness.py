"""All the untimed calls that decide whether a candidate is correct."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from flopsmith.protocol.failures import Note, Refused
from flopsmith.protocol.runner import CallReport, Transform
from flopsmith.worker.referee.checked_call import CheckedCall, RuleCheck
from flopsmith.worker.referee.inputs import Case, one_signed, scalings
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.runtime.compare import Error
from flopsmith.worker.task import Task, is_rare
from flopsmith.worker.tensors import Arguments

_CALLS_AT_ONE_SHAPE = 16
_SLOW_CALL_SECONDS = 1.5
_SLOW_DESCRIBED_SECONDS = 0.1
"""A task made from the user's code has many more shapes and inputs to alter."""

_Alterations = Callable[[Task, Arguments], Iterator[tuple[str, Transform]]]


class CorrectnessCheck:
    """Each of its two steps raises `Refused` at the first fault."""

    def __init__(self, task: OpenTask, candidate: Kernel) -> None:
        self._task, self._candidate = task, candidate
        self._is_eager = task.definition.library_calls and candidate.source == task.start.source
        """The start of such a task may leave everything to PyTorch, as no candidate may."""
        self._is_the_reference = task.definition.is_original(candidate.source)
        """Only nondeterminism can fail such a candidate, and the plain calls catch that."""
        self.error = Error()
        self.calls = 0
        self.notes: list[Note] = []
        self.reports: dict[Case, CallReport] = {}
        """Of the last call at each shape."""
        self.on_constants: set[str] = set()
        """The operators that were seen at work on constants alone."""
        self.case = task.checks[0]
        """The shape of the latest call."""
        self._seconds: dict[Case, float] = {}
        self._by_pytorch: dict[Case, set[int]] = {}
        """The outputs that PyTorch made alone in every call at a shape, the altered ones too."""

    def make_plain_calls(self) -> None:
        """One call at each shape. These are cheap, and their faults have the clearest messages."""
        task = self._task
        _ = self._candidate.runner  # An error on import belongs to no shape.
        hidden = [] if self._is_the_reference else task.hidden
        cases = [*task.checks, *hidden, *task.example_calls, *task.bench_inputs]
        self._make_all(map(task.call_at, cases))

    def make_altered_calls(self) -> None:
        """Calls on altered and scrambled inputs, at the same address, and many in a row."""
        if not self._is_the_reference:
            self._make_all(self._altered_calls())
            if not self._is_eager:
                self._require_own_work()

    def _make_all(self, calls: Iterable[CheckedCall]) -> None:
        for call in calls:
            self.case = call.case
            try:
                self._make(call)
            except Refused as refusal:
                self._excuse_or_raise(call, refusal)

    def _require_own_work(self) -> None:
        # At the smallest shapes a copy of an input can be the answer, honestly.
        largest = max(self._task.checks, key=lambda case: case.elements)
        for case, outputs in self._by_pytorch.items():
            if outputs - case.by_pytorch and (case.kind != "CHECK" or case is largest):
                raise Refused(
                    "pytorch_result",
                    "PyTorch produces the result: its copies or operators make it from the "
                    "inputs, with no help from the candidate's kernels",
                ).during(f"At {case}")

    def _altered_calls(self) -> Iterator[CheckedCall]:
        task, definition = self._task, self._task.definition
        small = [*task.checks, *task.hidden]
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
                yield from _altered(task.call_at(case), scalings)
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
                yield from _altered(task.call_at(case), one_signed)
        repeated = quickest[0]
        yield task.call_at(repeated)
        for _ in range(_CALLS_AT_ONE_SHAPE):
            yield _at_same_address(task.call_at(repeated))
        yield replace(task.call_at(repeated), scrambled=True)
        for case in task.bench_inputs:
            sampled = replace(task.call_at(case), sampled=True)
            yield replace(sampled, scrambled=True)
            yield from _altered(replace(sampled, same_address=True), scalings)

    def _make(self, call: CheckedCall) -> None:
        rules: RuleCheck = self._task.rules.learn if self._is_eager else self._task.rules.enforce
        if call.case in self._task.example_calls:
            # An edge case may return early or fall back to PyTorch, so only its results count.
            rules = lambda report, expected: None  # noqa: E731
        began = time.monotonic()
        error, report = call.make(self._candidate.runner, rules)
        self._seconds.setdefault(call.case, time.monotonic() - began)
        self.error, self.calls = self.error.worst(error), self.calls + 1
        self.reports[call.case] = report
        self.on_constants.update(report.on_constants)
        outputs = set(report.by_pytorch)
        self._by_pytorch[call.case] = self._by_pytorch.get(call.case, outputs) & outputs

    def _excuse_or_raise(self, call: CheckedCall, refusal: Refused) -> None:
        """An altered call does not count if the starting kernel fails it too."""
        if refusal.code == "not_runnable":
            raise refusal
        if not ((call.transform or call.scrambled) and refusal.kind in ("mismatch", "runtime")):
            raise refusal.during(str(call)) from None
        if refusal.kind == "runtime":
            self._candidate.reset()
        if not self._task.start_passes(call):
            what = f"Calls {call.circumstance}" if call.transform else "Work done outside kernels"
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


def _altered(plain: CheckedCall, alterations: _Alterations) -> Iterator[CheckedCall]:
    """The altered forms of a call for which the reference has a finite result."""
    for phrase, transform in alterations(plain.task, plain.arguments):
        call = replace(plain, transform=transform, circumstance=phrase)
        try:
            counts = call.expected.finite
        except Exception:
            counts = False
        if counts:
            yield call


def _at_same_address(call: CheckedCall) -> CheckedCall:
    return replace(call, same_address=True, circumstance="with new values at the same address")
