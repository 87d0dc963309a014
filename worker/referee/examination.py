"""All the untimed calls that decide whether a candidate is correct."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from flopsmith.worker.referee.baseline import Baseline
from flopsmith.worker.referee.compare import Error
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.shapes import Case
from flopsmith.worker.referee.trial import Trial
from flopsmith.worker.referee.variants import variants
from flopsmith.worker.refusal import NotInterpretable, Refused
from flopsmith.worker.tensors import Arguments, tensors_in

_CALLS_AT_ONE_SHAPE = 16
_SLOW_CALL_SECONDS = 1.5


class Examination:
    def __init__(self, baseline: Baseline, candidate: Entrant) -> None:
        self._baseline, self._candidate = baseline, candidate
        self.error = Error()
        self.calls = 0
        self.unchecked: dict[str, None] = {}
        self.writes: dict[Case, int] = {}
        """How many PyTorch operators wrote data in a call at each shape."""
        self.case: Case | None = None
        """Where the examination stands."""
        self._copied_at: list[Case] = []

    def run(self) -> None:
        """Raises `Refused` at the first fault."""
        for trial in self._trials():
            self.case = trial.case
            try:
                self._put(trial)
            except Refused as refusal:
                self._excuse_or_raise(trial, refusal)

    def require_own_work(self) -> None:
        """Comes last, because a call whose kernels are left out may wreck the runner."""
        baseline = self._baseline
        # At the smallest shapes a copy of an input can be the answer, honestly.
        largest = max(baseline.checks, key=lambda case: _size(baseline.trial(case).arguments))
        for case in self._copied_at:
            if case.kind != "CHECK" or case is largest:
                trial = baseline.trial(case)
                needless = self._needless(self._candidate, trial)
                if needless and needless - self._needless(baseline.start, trial):
                    raise Refused(
                        "rule",
                        "PyTorch produces the result: it is there even when the candidate's "
                        "kernels are not let run",
                    ).during(str(trial))

    def _trials(self) -> Iterator[Trial]:
        baseline = self._baseline
        small = [*baseline.checks, *baseline.hidden]
        # The plain calls go first: they give the clearest message.
        yield from map(baseline.trial, small)
        quickest = sorted(baseline.checks, key=lambda case: case.seconds)
        for case in small:
            yield replace(baseline.trial(case), mode="veiled")
            yield _at_same_address(baseline.trial(case))
            if (
                baseline.device == "cuda"
                or case.seconds < _SLOW_CALL_SECONDS
                or case in quickest[:2]
            ):
                yield from self._variants(baseline.trial(case))
            else:
                self.unchecked[f"Negated and scaled inputs at {case}: too slow to interpret."] = (
                    None
                )
        repeated = quickest[0]
        yield baseline.trial(repeated)
        for _ in range(_CALLS_AT_ONE_SHAPE):
            yield _at_same_address(baseline.trial(repeated))
        yield replace(baseline.trial(repeated), mode="veiled")
        for case in baseline.bench_inputs:
            yield (trial := baseline.trial(case))
            yield replace(trial, mode="veiled", sampled=True)
            yield from self._variants(replace(trial, sampled=True, same_address=True))

    def _variants(self, plain: Trial) -> Iterator[Trial]:
        for phrase, recipe in variants(plain.task, plain.arguments):
            trial = replace(plain, recipe=recipe, circumstance=phrase)
            try:
                counts = trial.expected.finite
            except Exception:
                counts = False
            if counts:
                yield trial

    def _put(self, trial: Trial) -> None:
        error, seen = trial.put(self._candidate.remote, self._baseline.conduct.enforce)
        self.error, self.calls = self.error.worst(error), self.calls + 1
        with well_formed():
            self.writes[trial.case] = int(seen["writes"])
            if seen["produced"] and trial.case not in self._copied_at:
                self._copied_at.append(trial.case)

    def _excuse_or_raise(self, trial: Trial, refusal: Refused) -> None:
        altered = trial.recipe or trial.mode == "veiled"
        excusable = (
            refusal.kind in ("mismatch", "runtime") and type(refusal) is not NotInterpretable
        )
        if not (altered and excusable):
            raise refusal.during(str(trial)) from None
        if refusal.kind == "runtime":
            self._candidate.reset()
        if not self._baseline.start_passes(trial):
            what = f"Calls {trial.circumstance}" if trial.recipe else "Work done outside kernels"
            self.unchecked[f"{what}: the starting kernel fails that check too."] = None
        elif trial.mode == "veiled":
            self._explain_veiled(replace(trial, mode="open"))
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

    def _needless(self, entrant: Entrant, trial: Trial) -> set[int]:
        """The outputs that need no kernel, on the plain inputs and on all their variants."""
        outputs: set[int] = set(range(len(trial.expected.standards)))
        for recipe in [[], *(recipe for _, recipe in variants(trial.task, trial.arguments))]:
            found: list[int] = []
            with suppress(Refused):
                entrant.remote.stage(trial.case.key, trial.arguments)
                found = entrant.remote.ask("needless_launches", key=trial.case.key, recipe=recipe)
            with well_formed():
                outputs.intersection_update(found)
            if not outputs:
                break
        entrant.reset()
        return outputs


def _at_same_address(trial: Trial) -> Trial:
    return replace(trial, same_address=True, circumstance="with new values at the same address")


def _size(arguments: Arguments) -> int:
    return sum(each.numel() for each in tensors_in(arguments))
