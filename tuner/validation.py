"""Finds the fastest config of a search that passes the full check."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Verdict
from flopsmith.tuner.knobs import Knob
from flopsmith.tuner.search import TrialHistory
from flopsmith.tuner.space import Config, Space


@dataclass
class Validation:
    winner: Config | None = None
    refusals: list[str] = field(default_factory=list)
    left_alone: list[Knob] = field(default_factory=list)
    """The knobs that the refusals point to."""


def validate(
    judge: Judge, space: Space, history: TrialHistory, checks: int, say: Callable[[str], None]
) -> Validation:
    """Finds the fastest config that passes the full check.

    Reading code can mistake a number for a knob, such as a block size that is also the size of a
    quantization group. Each refusal narrows down which one it was.
    """
    found = Validation()
    refused: list[set[Knob]] = []
    suspects: list[Knob] = []
    for checks_left in reversed(range(checks)):
        # A config must leave one suspect alone, and all of them for the last check.
        needed = min(len(suspects), 1) if checks_left else len(suspects)
        ranking = history.ranking()
        likely = [c for c in ranking if len(suspects - space.changes(c).keys()) >= needed]
        if not (winners := history.winners(likely)):
            break
        say("checking the next config" if refused else "checking the fastest config")
        verdict, changed = judge.check(history.tried[winners[0]]), space.changes(winners[0])
        # No knob is to blame if the kernel's speed depends on the data as it was written.
        is_fragile = _is_fragile(verdict) and not _is_fragile(
            judge.check(history.tried[space.start])
        )
        if verdict.correct and not is_fragile:
            found.winner, found.left_alone = winners[0], [k for k in suspects if k not in changed]
            drop_likely_wrong(space, history, found.left_alone)
            break
        reason = first_line(verdict.failure.message) if verdict.failure else "it could not be run"
        if is_fragile:
            reason = "its speed depends on the data"
        found.refusals.append(reason)
        history.drop(winners[0], f"failed the full check: {reason}")
        refused.append({knob for knob in changed if not knob.is_option} or set(changed))
        # One knob that explains every refusal is likelier than several.
        likeliest = set.intersection(*refused) or set.union(*refused)
        suspects = [knob for knob in space.knobs if knob in likeliest]
        if checks_left:
            _step_back(space, history, winners[0], suspects)
    return found


def _is_fragile(verdict: Verdict) -> bool:
    return verdict.speed is not None and verdict.speed.depends_on_the_data


def _step_back(space: Space, history: TrialHistory, config: Config, suspects: list[Knob]) -> None:
    """Times the refused config without each suspect in turn, and without them all."""
    retreats = [space.reset(config, knobs) for knobs in (*([k] for k in suspects), suspects)]
    if new := [c for c in dict.fromkeys(retreats) if c not in history.tried and space.may_fit(c)]:
        history.measure(new)


def drop_likely_wrong(space: Space, history: TrialHistory, knobs: list[Knob]) -> None:
    """Drops the configs that change all these knobs, so that the table shows none as fast."""
    labels = ", ".join(knob.label for knob in knobs)
    for config in history.ranking() if knobs else []:
        if space.changes(config).keys() >= set(knobs):
            history.drop(config, f"changes {labels}, like a config that failed the full check")


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0]
