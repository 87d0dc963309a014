"""Makes a varied call smaller: to spare the interpreter, or to show a failure plainly."""

from dataclasses import replace

from flopsmith.worker.referee.trials import Trial, Trials
from flopsmith.worker.variations.call import VariedCall
from flopsmith.worker.variations.sizes import groups
from flopsmith.worker.variations.variation import Variation

_CHEAP_STEPS = 1000
_WORTH_SHRINKING = 0.75
_SMALL_SIZES = (3, 5, 7, 9, 11, 13, 15, 17, 19)
_MOST_TRIES = 12
_STEPS_FOR_TRIES = 40_000


def cheapest(trials: Trials, call: VariedCall, trial: Trial) -> tuple[VariedCall, Trial]:
    """With small sizes wherever that saves many steps. Sizes that differ go on differing."""
    for label in _free_labels(call):
        is_slow = trial.outcome == "too slow"
        if not is_slow and trial.steps <= _CHEAP_STEPS:
            break
        old, taken = call.sizes[label], call.sizes.values()
        small = next((size for size in _SMALL_SIZES if size not in taken), 2)
        for size in _below(old, *(n for n in (small, 16, old // 4, old // 2) if n not in taken)):
            smaller = call.with_sizes({label: size})
            variation = Variation("", "", smaller, is_structural=True)
            found = trials.attempt(variation, None if is_slow else trial)
            if found.outcome in ("passed", "failed", "too slow"):
                if is_slow or (found.expected and found.steps < _WORTH_SHRINKING * trial.steps):
                    call, trial = smaller, found
                break
    return call, trial


def smallest_failing(
    trials: Trials, variation: Variation, trial: Trial, base: Trial | None
) -> tuple[Variation, Trial]:
    """The same failure at the smallest sizes that a few tries find."""
    tries, most = 0, min(_MOST_TRIES, _STEPS_FOR_TRIES // max(trial.steps, 1))
    for label in _free_labels(variation.call):
        old = variation.call.sizes[label]
        for size in _below(old, 2, 4, old // 8, old // 2):
            if (tries := tries + 1) > most:
                return variation, trial
            twin = variation.twin
            smaller = replace(
                variation,
                call=variation.call.with_sizes({label: size}),
                twin=twin and replace(twin, call=twin.call.with_sizes({label: size})),
            )
            found = trials.confirmed(smaller, base)
            is_whole = set(found.original.cut_short) <= set(trial.original.cut_short)
            codes = {one.refusal and one.refusal.code for one in (found, trial)}
            if is_whole and len(codes) == 1:
                variation, trial = smaller, found
                break
    return variation, trial


def _free_labels(call: VariedCall) -> list[str]:
    """A grid was worked out for the recorded sizes, by code that was not seen."""
    return [] if "grid" in call.described else list(groups(call))


def _below(old: int, *sizes: int) -> list[int]:
    return [size for size in dict.fromkeys(sizes) if 1 < size < old]
