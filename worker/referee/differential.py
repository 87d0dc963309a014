"""Tests a candidate against the user's function, on the calls that the function supports.

It starts from a small form of each recorded call, and changes one thing at a time. A changed call
is then changed in its turn if it switches a feature on or off, or reaches new lines.
"""

import ast
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from flopsmith.protocol.domain import Domain
from flopsmith.protocol.failures import Note, Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.worker.referee.checked_call import fresh_inputs
from flopsmith.worker.referee.inputs import Case
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.referee.oracle import OriginalRunner
from flopsmith.worker.referee.runners import DryRuns, Kernel, RunnerSetup
from flopsmith.worker.referee.shrinking import cheapest, smallest_failing
from flopsmith.worker.referee.states import states_of
from flopsmith.worker.referee.trials import STEPS_A_CALL, Trial, Trials
from flopsmith.worker.task import is_rare
from flopsmith.worker.variations import arguments, data, settings, sizes
from flopsmith.worker.variations.call import VariedCall
from flopsmith.worker.variations.clues import Clues, parsed
from flopsmith.worker.variations.coverage import Coverage, domain_of
from flopsmith.worker.variations.describing import describe, places
from flopsmith.worker.variations.variation import Alternatives, Base, Variation

Kind = Callable[[Base], Iterator[Alternatives]]

_OF_SHAPES: tuple[Kind, ...] = (
    *(sizes.small, sizes.apart, sizes.ratios, sizes.round_and_timed, sizes.ranks, sizes.large),
    *(sizes.coinciding, arguments.strides),
)
"""A kernel that is launched on a given grid takes none of these."""
_KINDS: tuple[Kind, ...] = (
    *(settings.settings, data.integers, data.unread, sizes.small, sizes.apart, sizes.ratios),
    *(arguments.strides, data.floats_together),
    *(data.floats, arguments.dtypes, sizes.round_and_timed, sizes.ranks),
    *(sizes.coinciding, data.floats_in_other_dtypes, sizes.large),
)
"""In the order of their worth, for when the steps run out."""
_OF_A_LIKE_CALL: tuple[Kind, ...] = (settings.settings, data.integers, sizes.apart)
_AS_RECORDED: tuple[Kind, ...] = (settings.settings, data.integers, data.unread, data.non_finite)
_OF_DATA: tuple[Kind, ...] = (data.integers, data.unread, data.floats_together, data.floats)
_OF_A_SWITCHED_CALL: tuple[Kind, ...] = (sizes.telling, data.integers, arguments.strides)
_WITHOUT_AN_INTERPRETER: tuple[Kind, ...] = (*_OF_DATA, sizes.small, sizes.large)
"""Any other needs a compile for each call."""

_STEPS_FOR_RECORDED_CALLS = 45 * STEPS_A_CALL
_STEPS_FOR_CHANGED_CALLS = 10 * STEPS_A_CALL
_STEPS_FOR_PAIRS = 4 * STEPS_A_CALL
"""Of two switches, and as many again for a switch with other sizes, indices and strides."""
_MOST_LONG_STARTS = 2
_MOST_COMPILES = 6
_MOST_SCRIPT_CHARS = 2200
_DROPS_NAN = (
    "On a call {}, the original's result has NaN and this one's has none. To hand it on, give "
    "`tl.maximum`, `tl.minimum` or `tl.clamp` `propagate_nan=tl.PropagateNan.ALL`."
)


@dataclass(frozen=True)
class _Start:
    """A call that both take, to be changed."""

    base: Base
    trial: Trial
    coverage: Coverage
    phrase: str = ""
    """How it differs from the recorded call. Empty if it does not."""
    kinds: tuple[Kind, ...] = _KINDS


class Differential:
    """For one task. It keeps the original's runner from one candidate to the next."""

    def __init__(self, task: OpenTask, setup: RunnerSetup, dry_runs: DryRuns) -> None:
        self._task, self._dry_runs, self._on_the_card = task, dry_runs, setup
        self._setup = replace(setup, device="cpu", lease=GpuLease(), timed=False, sealed=False)
        original, self._original = task.definition.original, None
        assert original
        if task.definition.reference is None:
            self._original = OriginalRunner(self._setup, original.source, seconds=30)

    def check(self, candidate: Kernel, timed: DryRun, seconds: float) -> tuple[Domain, list[Note]]:
        """Raises `Refused`. `candidate` has passed the task's own calls."""
        original = self._task.definition.original
        assert original
        if ast.dump(parsed(candidate.source)) == ast.dump(parsed(original.source)):
            return Domain(), []
        interpreted = Kernel(self._setup, candidate.source, seconds)
        trials = Trials(self._task.definition, self._original, interpreted, self._dry_runs)
        try:
            return _Search(self._task, trials, candidate, self._on_the_card, seconds).run(
                {launch.name for launch in timed.launches}
            )
        finally:
            interpreted.discard()


class _Search:
    def __init__(
        self, task: OpenTask, trials: Trials, candidate: Kernel, setup: RunnerSetup, seconds: float
    ) -> None:
        assert task.definition.original
        self._task, self._trials, self._candidate = task, trials, candidate
        self._lease, self._units = setup.lease, setup.card.units
        self._original = task.definition.original
        self._is_pytorch = task.definition.reference is not None
        self._deadline = time.monotonic() + seconds
        self._most_steps = 0
        self._functions: dict[str, Coverage] = {}
        self._lines: set[tuple[str, int]] = set()
        self._signatures: set[object] = set()
        self._tried: set[str] = set()
        self._passed: dict[str, tuple[Variation, Trial]] = {}
        self._changed: list[_Start] = []
        self._compiling: list[tuple[Coverage, Variation, Future[DryRun]]] = []
        self._unchecked = 0
        self._notes: list[Note] = []

    def run(self, timed_kernels: set[str]) -> tuple[Domain, list[Note]]:
        starts = list(self._starts())
        self._vary(starts, _STEPS_FOR_RECORDED_CALLS - self._trials.steps)
        changed = list(self._changed)
        switched = [found for start in starts for found in self._switched(start)]
        self._vary(switched, _STEPS_FOR_PAIRS)
        self._vary([replace(one, kinds=_OF_A_SWITCHED_CALL) for one in switched], _STEPS_FOR_PAIRS)
        self._vary(changed, _STEPS_FOR_CHANGED_CALLS)
        unreached = sorted(timed_kernels - self._trials.kernels)
        for coverage in self._functions.values():
            coverage.pin_what_was_never_taken()
        for start in starts:
            if self._is_pytorch:
                start.coverage.pin_what_pytorch_also_takes(start.base.call)
            if unreached:
                _pin_everything(start)
        for coverage, variation, job in self._compiling:
            if job.result().failure:
                coverage.exclude(variation)
        text = (
            f"{self._unchecked} varied calls, because the interpreter is too slow for them or "
            "cannot run them. Such flags, dtypes and strides go to the original."
        )
        notes = self._notes[:1] + [Note("unvaried", text)] * bool(self._unchecked)
        if unreached and starts:
            text = (
                f"Varied calls of `{unreached[0]}`: no call small enough to interpret reaches it."
            )
            notes.append(Note("unvaried", text))
        states = [
            state
            for name, one in self._functions.items()
            for state in states_of(self._task.definition, name, one.recorded, one.passed_calls)
        ]
        return replace(domain_of(list(self._functions.values())), states=states), notes

    # ---- The calls to start from ----

    def _starts(self) -> Iterator[_Start]:
        task = self._task
        shared = [case for case in task.example_calls if case.shape.get("same_tensor")]
        by_kind: dict[object, list[Case]] = {}
        for case in (*task.checks, *shared):
            if not is_rare(case.shape):
                by_kind.setdefault((case.shape.get("call"), case in shared), []).append(case)
        for cases in by_kind.values():
            calls = [describe(fresh_inputs(task.definition, case, "cpu")) for case in cases]
            # Sizes that are equal by chance would be changed together.
            call = min(calls, key=lambda call: (-len(call.sizes), call.elements))
            wrt = max((other.described.get("wrt", []) for other in calls), key=len)
            is_a_translation = not Clues(self._candidate.source, call.function).is_defined
            is_a_problem = call.described.keys() & {"packed", "is_held"}
            if not (is_a_translation or is_a_problem):
                yield from self._starts_from(call.with_leaves({("wrt",): wrt}), cases[0])

    def _starts_from(self, whole: VariedCall, case: Case) -> Iterator[_Start]:
        function, clues = whole.function, Clues(self._original.source, whole.function)
        if function not in self._functions:
            self._functions[function] = Coverage(function, clues, self._recorded(function))
        timed = self._timed_sizes(whole, case)
        first = self._trials.attempt(Variation("", "", whole), None)
        if first.outcome == "cannot interpret" and self._task.device == "cuda":
            self._trials.move_to_gpu(self._candidate, self._lease)
            first = self._trials.attempt(Variation("", "", whole), None)
        call, trial = cheapest(self._trials, whole, first)
        if trial.outcome == "failed":
            variation = Variation("", "", call)
            trial = self._trials.confirmed(variation, None)
            self._refuse_if_failed(variation, trial, None, "")
        is_new = self._reaches_new_lines(trial) or (function, *call.inputs) not in self._signatures
        self._signatures.add((function, *call.inputs))
        own = Clues(self._candidate.source, function)
        bounds = (own.bounds - clues.integers) | {self._units * own.mentions("multi_?processor")}
        domains = self._task.definition.domains
        restricted = {name for name, domain in domains.items() if isinstance(domain, str)}
        base = Base(
            call,
            trial.original,
            [],
            clues,
            own.integers - clues.integers,
            bounds,
            timed,
            self._is_pytorch,
            restricted,
        )
        is_new = is_new or bool(call.described.get("same_tensor"))
        kinds = (data.some_nan, *_KINDS) if is_new else _OF_A_LIKE_CALL
        coverage = self._functions[function]
        yield _Start(_based_on(base, call, trial), trial, coverage, "", kinds)
        if call != whole and first.outcome == "passed":  # A window may be no smaller than `call`.
            base = _based_on(base, whole, first)
            self._changed.append(_Start(base, first, coverage, "like the example's", _AS_RECORDED))

    def _recorded(self, function: str) -> list[VariedCall]:
        calls = (self._outline(case) for case in self._cases())
        return [call for call in calls if call and call.function == function]

    def _cases(self) -> list[Case]:
        return [*self._task.benches, *self._task.example_calls, *self._task.checks]

    def _outline(self, case: Case) -> VariedCall | None:
        with suppress(Exception):  # A `make_inputs` that reads its own values.
            return describe(fresh_inputs(self._task.definition, case, "meta"))
        return None

    def _timed_sizes(self, call: VariedCall, like: Case) -> dict[str, int]:
        alike = (c for c in self._cases() if c.shape.get("call") == like.shape.get("call"))
        if (timed := next(filter(None, map(self._outline, alike)), None)) is None:
            return {}
        there = places(timed)
        return {
            size.label: timed.size_of(there[place]) - size.plus
            for place, size in places(call).items()
            if place in there
        }

    # ---- Changing them ----

    def _switched(self, start: _Start) -> Iterator[_Start]:
        """The calls that passed with one flag, string or optional argument changed."""
        for alternatives in settings.switches(start.base):
            keys = (_key(start.base, variation) for variation in alternatives)
            if found := next(filter(None, map(self._passed.get, keys)), None):
                variation, trial = found
                base = _based_on(start.base, variation.call, trial)
                yield _Start(base, trial, start.coverage, variation.phrase, (settings.switches,))

    def _vary(self, starts: list[_Start], steps: int) -> None:
        """They take turns, so that each gets its share of the steps."""
        self._most_steps = self._trials.steps + steps
        self._tried |= {_key(one.base, Variation("", "", one.base.call)) for one in starts}
        turns = deque((start, _alternatives(start)) for start in starts)
        while turns:
            start, remaining = turns.popleft()
            if (found := next(remaining, None)) is not None:
                self._try(start, *found)
                turns.append((start, remaining))

    def _try(self, start: _Start, kind: Kind, alternatives: Alternatives) -> None:
        failed_guess: tuple[Variation, Trial] | None = None
        is_settled, last = False, None
        for variation in alternatives:
            if (key := _key(start.base, variation)) in self._tried:
                if variation.duty == "guess" and key in self._passed:
                    return
                is_settled = is_settled or variation.duty != "guess"
                continue
            trial, last = self._trial(start, kind, variation), variation
            if trial.outcome != "skipped":
                self._tried.add(key)
            if trial.outcome == "passed":
                self._passed[key] = variation, trial
            if trial.outcome == "unsupported":
                start.coverage.note_untaken(variation)
                continue
            if trial.outcome != "passed" and variation.duty == "guess":
                failed_guess = failed_guess or ((variation, trial) if trial.refusal else None)
                continue
            is_settled = True
            self._take(start, kind, variation, trial)
            if trial.outcome == "passed" or variation.pins:
                break
        if failed_guess and not is_settled:
            self._refuse_if_failed(*failed_guess, start.trial, start.phrase)
        if last and last.duty == "guess" and (failed_guess or not is_settled):
            start.coverage.exclude(last)

    def _trial(self, start: _Start, kind: Kind, variation: Variation) -> Trial:
        is_spent = self._trials.steps > self._most_steps or time.monotonic() > self._deadline
        is_possible = kind in _WITHOUT_AN_INTERPRETER or not self._trials.on_gpu
        if is_spent or not is_possible or start.trial.outcome != "passed":
            return Trial("skipped")
        return self._trials.confirmed(variation, start.trial)

    def _take(self, start: _Start, kind: Kind, variation: Variation, trial: Trial) -> None:
        coverage = start.coverage
        is_size = any(pin.feature == "size" for pin in variation.pins)
        needs_a_guard = not start.phrase or kind is settings.switches
        if trial.outcome == "passed":
            coverage.passed.append(variation)
            if kind is sizes.large and is_size and _needs_a_block_for_the_axis(variation, trial):
                coverage.pin(variation.pins[0])
            if not start.phrase and self._may_not_compile(kind, variation, trial):
                job = self._trials.compile_candidate(variation)
                self._compiling.append((coverage, variation, job))
            self._keep_if_promising(start, kind, variation, trial)
        elif trial.refusal:
            if _is_required(variation, trial.refusal):
                self._refuse_if_failed(variation, trial, start.trial, start.phrase)
            coverage.note_wrong(variation)
            if kind is data.some_nan:  # No guard can look at the data.
                self._notes.append(Note("drops_nan", _DROPS_NAN.format(variation.phrase)))
        elif needs_a_guard and self._is_a_gap(variation, trial, is_size):
            self._unchecked += 1
            if not is_size:
                coverage.exclude(variation)

    def _may_not_compile(self, kind: Kind, variation: Variation, trial: Trial) -> bool:
        """Blocks that fit in half precision may not in fp32, and each branch has its own types."""
        if len(self._compiling) >= _MOST_COMPILES or not variation.pins:
            return False
        is_a_new_branch = not self._lines >= _lines_of(trial)
        is_all_floats = kind is arguments.dtypes and variation.topic == "dtypes"
        return is_all_floats or (kind is settings.settings and is_a_new_branch)

    def _is_a_gap(self, variation: Variation, trial: Trial, is_size: bool) -> bool:
        if trial.outcome == "cannot interpret":  # As a rule, that is a compile error.
            return (
                bool(variation.pins) and not is_size and self._trials.original_compiles(variation)
            )
        # Large sizes are tried for as long as they are affordable.
        return trial.outcome == "skipped" or variation.topic != "sizes"

    def _keep_if_promising(
        self, start: _Start, kind: Kind, variation: Variation, trial: Trial
    ) -> None:
        has_new_tensor = variation.call.inputs.keys() > start.base.call.inputs.keys()
        kinds = _KINDS if self._reaches_new_lines(trial) or has_new_tensor else ()
        # A loop over blocks is no new line, and has faults of its own on special values.
        is_long = kind is sizes.large and trial.candidate.steps > start.trial.candidate.steps
        has_room = sum(other.kinds is _OF_DATA for other in self._changed) < _MOST_LONG_STARTS
        if not kinds and is_long and has_room and trial.steps < 5 * start.trial.steps:
            kinds = _OF_DATA
        elif not kinds and is_long and has_room:
            kinds = (data.non_finite,)
        if kinds:
            base = _based_on(start.base, variation.call, trial)
            self._changed.append(_Start(base, trial, start.coverage, variation.phrase, kinds))

    def _reaches_new_lines(self, trial: Trial) -> bool:
        known = len(self._lines)
        self._lines |= _lines_of(trial)
        return len(self._lines) > known

    # ---- Refusing ----

    def _refuse_if_failed(
        self, variation: Variation, trial: Trial, base: Trial | None, earlier: str
    ) -> None:
        if not (trial.refusal and self._trials.original_compiles(variation)):
            return
        variation, trial = smallest_failing(self._trials, variation, trial, base)
        assert trial.refusal
        how = ", and ".join(filter(None, [earlier, variation.phrase])) or "at small sizes"
        message = f"{trial.refusal.message.rstrip('.')}. The original also takes a call {how}."
        script = variation.call.script(trial.seed, self._original.module)
        if len(script) <= _MOST_SCRIPT_CHARS:
            message += f" The smallest that fails:\n\n{script}"
        raise Refused(trial.refusal.code, message, trial.refusal.line)


def _alternatives(start: _Start) -> Iterator[tuple[Kind, Alternatives]]:
    has_grid = "grid" in start.base.call.described
    for kind in start.kinds:
        if not (has_grid and kind in _OF_SHAPES):
            yield from ((kind, alternatives) for alternatives in kind(start.base))


def _key(base: Base, variation: Variation) -> str:
    """The same for one call, in whichever order its keywords were changed, or changed back."""
    call = variation.call
    defaults = {parameter.name: repr(parameter.default) for parameter in base.clues.parameters()}
    given = sorted(call.described.get("kwargs", {}).items())
    kwargs = {name: value for name, value in given if repr(value) != defaults.get(name)}
    return call.with_leaves({("kwargs",): kwargs}).script(0, None)


def _is_required(variation: Variation, refusal: Refused) -> bool:
    """If not, such calls go to the original."""
    if refusal.kind == "compile" and any(pin.feature == "dtype" for pin in variation.pins):
        return False
    only_raises = refusal.kind in ("runtime", "compile")
    return variation.duty != "optional" and not (variation.duty == "may raise" and only_raises)


def _lines_of(trial: Trial) -> set[tuple[str, int]]:
    executions = {"original": trial.original, "candidate": trial.candidate}
    return {(whose, line) for whose, execution in executions.items() for line in execution.lines}


def _pin_everything(start: _Start) -> None:
    """But sizes, at which the task's own calls have checked it."""
    for _, alternatives in _alternatives(start):
        for variation in alternatives:
            if not any(pin.feature == "size" for pin in variation.pins):
                start.coverage.exclude(variation)


def _based_on(base: Base, call: VariedCall, trial: Trial) -> Base:
    standards = trial.expected.standards if trial.expected else []
    shapes = [tuple(standard.reference.shape) for standard in standards]
    return replace(base, call=call, execution=trial.original, result_shapes=shapes)


def _needs_a_block_for_the_axis(variation: Variation, trial: Trial) -> bool:
    """Whether the candidate holds a long axis in one block, and the original does not."""
    call, pin = variation.call, variation.pins[0]
    length = call.shape_of(call.inputs[pin.path])[pin.axis]
    return length > 2**14 and trial.original.widest < length <= trial.candidate.widest < 4 * length
