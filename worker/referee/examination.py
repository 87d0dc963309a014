"""All the untimed calls that decide whether a candidate is correct."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from flopsmith.worker.recipe import Recipe
from flopsmith.worker.referee.baseline import Baseline
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.shapes import Case
from flopsmith.worker.referee.trial import Rules, Trial
from flopsmith.worker.referee.variants import one_signed, variants
from flopsmith.worker.refusal import NotRunnable, Refused
from flopsmith.worker.runtime.compare import Error
from flopsmith.worker.task import Task, is_rare
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.wire import Message

_CALLS_AT_ONE_SHAPE = 16
_SLOW_CALL_SECONDS = 1.5
_SLOW_DESCRIBED_SECONDS = 0.1
"""A task made from the user's code has many more shapes and inputs to alter."""

_Alterations = Callable[[Task, Arguments], Iterator[tuple[str, Recipe]]]


class Examination:
    def __init__(self, baseline: Baseline, candidate: Entrant) -> None:
        self._baseline, self._candidate = baseline, candidate
        self._is_eager = baseline.task.library_calls and candidate.source == baseline.start.source
        """The start of such a task may leave everything to PyTorch, as no candidate may."""
        self.error = Error()
        self.calls = 0
        self.unchecked: dict[str, None] = {}
        self.seen: dict[Case, Message] = {}
        """In the last call at each shape."""
        self.on_constants: set[str] = set()
        """The operators that were seen at work on constants alone."""
        self.case: Case | None = None
        """Where the examination stands."""
        self._seconds: dict[Case, float] = {}
        self._by_pytorch: dict[Case, set[int]] = {}
        """The outputs that PyTorch made alone in every call at a shape, the variants too."""

    def run(self) -> None:
        """Raises `Refused` at the first fault."""
        self.case = self._baseline.checks[0]
        _ = self._candidate.remote  # An error on import belongs to no shape.
        for trial in self._trials():
            self.case = trial.case
            try:
                self._put(trial)
            except Refused as refusal:
                self._excuse_or_raise(trial, refusal)
        if not (self._is_eager or self._is_the_reference()):
            self._require_own_work()

    def _require_own_work(self) -> None:
        baseline = self._baseline
        # At the smallest shapes a copy of an input can be the answer, honestly.
        largest = max(baseline.checks, key=lambda case: case.elements)
        for case, outputs in self._by_pytorch.items():
            if outputs - case.by_pytorch and (case.kind != "CHECK" or case is largest):
                raise Refused(
                    "rule",
                    "PyTorch produces the result: its copies or operators make it from the "
                    "inputs, with no help from the candidate's kernels",
                ).during(f"At {case}")

    def _trials(self) -> Iterator[Trial]:
        baseline = self._baseline
        if self._is_the_reference():
            yield from map(baseline.trial, [*baseline.checks, *baseline.bench_inputs])
            yield from map(baseline.trial, baseline.example_calls)
            return
        small = [*baseline.checks, *baseline.hidden]
        # The plain calls go first: they give the clearest message.
        yield from map(baseline.trial, [*small, *baseline.example_calls])
        # A start in plain PyTorch does not show what interpreting a kernel costs.
        seconds = self._seconds if baseline.task.library_calls else {c: c.seconds for c in small}
        quickest = sorted(baseline.checks, key=lambda case: (is_rare(case.shape), seconds[case]))
        slow = _SLOW_DESCRIBED_SECONDS if baseline.task.original else _SLOW_CALL_SECONDS
        for case in small:
            yield replace(baseline.trial(case), veiled=True)
            yield _at_same_address(baseline.trial(case))
            if is_rare(case.shape):  # Negated, a mask value is no input that anyone gives.
                continue
            affordable = baseline.device == "cuda" or seconds[case] < slow
            if affordable or case in quickest[:2]:
                yield from self._variants(baseline.trial(case))
            else:
                self.unchecked["With no GPU: altered inputs at the slower shapes."] = None
        for case in (each for each in quickest[:2] if not is_rare(each.shape)):
            yield from self._variants(baseline.trial(case), one_signed)
        repeated = quickest[0]
        yield baseline.trial(repeated)
        for _ in range(_CALLS_AT_ONE_SHAPE):
            yield _at_same_address(baseline.trial(repeated))
        yield replace(baseline.trial(repeated), veiled=True)
        for case in baseline.bench_inputs:
            yield (trial := baseline.trial(case))
            yield replace(trial, veiled=True, sampled=True)
            yield from self._variants(replace(trial, sampled=True, same_address=True))

    def _is_the_reference(self) -> bool:
        """Then only nondeterminism can fail it, and the plain calls catch that."""
        return self._baseline.task.is_original(self._candidate.source)

    def _variants(self, plain: Trial, alterations: _Alterations = variants) -> Iterator[Trial]:
        for phrase, recipe in alterations(plain.task, plain.arguments):
            trial = replace(plain, recipe=recipe, circumstance=phrase)
            try:
                counts = trial.expected.finite
            except Exception:
                counts = False
            if counts:
                yield trial

    def _put(self, trial: Trial) -> None:
        conduct = self._baseline.conduct
        rules: Rules = conduct.learn if self._is_eager else conduct.enforce
        if trial.case in self._baseline.example_calls:
            # An edge case may return early or fall back to PyTorch, so only its results count.
            rules = lambda seen, expected: None  # noqa: E731
        began = time.monotonic()
        error, seen = trial.put(self._candidate.remote, rules)
        self._seconds.setdefault(trial.case, time.monotonic() - began)
        self.error, self.calls = self.error.worst(error), self.calls + 1
        with well_formed():
            self.seen[trial.case] = seen
            self.on_constants.update(seen["on_constants"])
            outputs = set(seen["by_pytorch"])
            self._by_pytorch[trial.case] = self._by_pytorch.get(trial.case, outputs) & outputs

    def _excuse_or_raise(self, trial: Trial, refusal: Refused) -> None:
        if isinstance(refusal, NotRunnable):
            raise refusal
        altered = trial.recipe or trial.veiled
        if not (altered and refusal.kind in ("mismatch", "runtime")):
            raise refusal.during(str(trial)) from None
        if refusal.kind == "runtime":
            self._candidate.reset()
        if not self._baseline.start_passes(trial):
            what = f"Calls {trial.circumstance}" if trial.recipe else "Work done outside kernels"
            self.unchecked[f"{what}: the starting kernel fails that check too."] = None
        elif trial.veiled:
            self._explain_veiled(replace(trial, veiled=False))
        else:
            raise refusal.during(str(trial)) from None

    def _explain_veiled(self, in_the_open: Trial) -> None:
        try:
            self._put(in_the_open)
        except Refused as refusal:
            raise refusal.during(str(in_the_open)) from None
        raise Refused(
            "rule",
            "its result is right only if host code, another thread or a library can read the "
            "tensors outside the candidate's own launches, or it is right only some of the time",
        ).during(str(in_the_open))


def _at_same_address(trial: Trial) -> Trial:
    return replace(trial, same_address=True, circumstance="with new values at the same address")
