"""Decides, from the attempts so far, whether there is another round and what it tries."""

from itertools import cycle, groupby, islice

from flopsmith.agents.attempt import Attempt
from flopsmith.graph.context import Run
from flopsmith.graph.state import Branch
from flopsmith.graph.store.replies import find_recording

MAX_REPAIRS = 2
"""In a row. After that the next attempt starts from the best kernel."""

_TECHNIQUES = (
    "fusion: fewer launches, and no intermediate in memory",
    "an online algorithm: fewer passes over the data",
    "tiling: more use of each loaded value",
    "coalesced and wide memory access",
    "another split of the work between programs",
    "less arithmetic and masking in the innermost loop",
    "the order in which programs go over the data, for the cache",
    "a persistent kernel",
)


def reason_to_stop(run: Run, seconds: float) -> str | None:
    settings, attempts = run.settings, run.attempts()
    rounds = [list(each) for _, each in groupby(attempts, lambda attempt: attempt.round)]
    if run.cast.is_builtin and not settings.tune:
        return "with no model and no tuning there is nothing to try"
    if len(rounds) >= settings.rounds:
        return f"the budget of {settings.rounds} round{'s' * (settings.rounds != 1)} is spent"
    if seconds >= 60 * settings.max_minutes:
        return f"the budget of {settings.max_minutes:g} minutes is spent"
    if run.spend.tokens >= settings.max_tokens:
        return f"the budget of {settings.max_tokens:,} tokens is spent"
    if (run.spend.dollars or 0) >= settings.max_dollars:
        return f"the budget of ${settings.max_dollars:g} is spent"
    if replayed := run.cast.replayed:
        return None if find_recording(replayed, len(attempts) + 1) else "every reply is played"
    if idle := _idle_rounds(rounds, settings.patience):
        return f"{idle} rounds in a row brought no gain"
    profile = run.profile(run.best()) if attempts and run.device.present else None
    if profile and profile.at_floor:
        return "the best kernel is within 5% of the card's floor, and no slower than PyTorch"
    return None


def next_branches(run: Run) -> list[Branch]:
    attempts, best = run.attempts(), run.best().id
    last = [each for each in attempts if each.round == attempts[-1].round]
    gained = [each for each in last if each.promoted]
    # Once a round has gained, its failures are edits of a kernel that is no longer the best.
    repairs = [] if gained else [each for each in last if _is_worth_repair(each)]
    told = gained or [each for each in last if each not in repairs] or last
    width = 1 if run.cast.is_builtin else run.settings.width
    techniques = iter(_techniques(run, width, len(attempts)))
    branches = []
    for place in range(width):
        repair = repairs[place] if place < len(repairs) else None
        answered = repair or (told[-1] if told else None)
        branches.append(
            Branch(
                folder=str(run.folder.path),
                id=len(attempts) + place + 1,
                round=last[0].round + 1 if last else 1,
                parent=(repair.id if repair.file else repair.parent) if repair else best,
                answers=answered.id if answered else None,
                repairs=repair.repairs + 1 if repair else 0,
                technique=None if repair else next(techniques, None),
            )
        )
    replayed = run.cast.replayed
    return [each for each in branches if not replayed or find_recording(replayed, each["id"])]


def _idle_rounds(rounds: list[list[Attempt]], patience: int) -> int:
    """A round with nothing but failures counts half, as its idea has not had its chance."""
    weight = 0.0
    for count, attempts in enumerate(reversed(rounds), 1):
        if any(each.promoted for each in attempts):
            break
        weight += 0.5 if all(each.route == "failed" for each in attempts) else 1
        if weight >= patience:
            return count
    return 0


def _is_worth_repair(attempt: Attempt) -> bool:
    return attempt.route == "failed" and attempt.repairs < MAX_REPAIRS


def _techniques(run: Run, width: int, offset: int) -> list[str]:
    """A different one for each branch: first those that the profile calls for."""
    if width == 1:
        return []
    profile = run.profile(run.best())
    found = {each.technique: each.advice for each in reversed(profile.findings if profile else [])}
    advised = [f"{technique}: {advice}" for technique, advice in reversed(found.items())]
    general = list(islice(cycle(_TECHNIQUES), offset, offset + len(_TECHNIQUES)))
    paired = [
        f"{one}; together with {other}" for one in general for other in general if one < other
    ]
    return [*advised, *general, *paired][:width]
