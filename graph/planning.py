"""Decides, from the attempts so far, whether there is another round and what it tries."""

from itertools import combinations, takewhile

from flopsmith.agents.attempt import Attempt, in_rounds, leader_of
from flopsmith.graph.context import Run
from flopsmith.graph.state import Branch
from flopsmith.profiler.techniques import all_ideas, ideas_for
from flopsmith.store.replies import Assignment, all_answered

MAX_REPAIRS = 2
"""In a row. After that the next attempt starts from the best kernel."""

_OWN_CHOICE = ("your own choice", "Whatever you expect to pay most.")


def reason_to_stop(run: Run) -> str | None:
    """Time comes last, so that a finished run that is resumed gives the same reason."""
    budget, rounds = run.budget, in_rounds(run.attempts())
    if not run.settings.optimize:
        return "only a translation was asked for"
    if run.cast.is_builtin and (done := _tuner_is_done(run)):
        return done
    if spent := budget.out_of_rounds(len(rounds)):
        return spent
    if run.cast.replayed and not _recorded_round(run):
        return "every reply is played"
    if run.cast.is_builtin or run.cast.replayed:
        return budget.out_of_time()
    reason = budget.out_of_credit() or _stopped_paying(run, rounds) or budget.out_of_time()
    return reason or (
        "its winner has been translated" if run.attempts(agent="translator") else None
    )


def next_branches(run: Run, folder: str) -> list[Branch]:
    attempts, best = run.attempts(), run.best().id
    last = in_rounds(attempts)[-1] if attempts else []
    leader = leader_of(last) if last else None
    fresh = Branch(
        folder=folder,
        agent="optimizer",
        id=last[-1].id + 1 if last else 1,
        round=last[-1].round + 1 if last else 1,
        parent=best,
        answers=leader.id if leader else None,
        repairs=0,
        technique=None,
    )
    if run.cast.is_builtin:
        return [fresh]
    if run.cast.replayed:
        return [fresh | {"id": each.id} for each in _recorded_round(run)]
    width = run.budget.affordable_width(len(attempts))
    # Once a round has gained, its failures are edits of a kernel that is no longer the best.
    failures = [] if leader and leader.promoted else list(filter(is_worth_repair, last))
    branches = [repair_of(fresh, each) for each in failures]
    techniques = _techniques(run) if width > 1 else [None]
    branches += [fresh | {"technique": each} for each in techniques]
    return [each | {"id": fresh["id"] + place} for place, each in enumerate(branches[:width])]


def _tuner_is_done(run: Run) -> str | None:
    """It searches once on each card: until it finds nothing, or its find has been judged."""
    if not run.settings.tune:
        return "with no model and no tuning there is nothing to try"
    of_best = run.earlier_search(run.best().source, "thorough")
    is_done = of_best is not None and of_best.source is None
    for last in run.attempts()[-1:]:
        of_parent = run.earlier_search(run.kernel(last.parent).source, "thorough")
        if last.file and of_parent and of_parent.source == run.kernel(last.id).source:
            is_done = True
    return "the parameter search is done" if is_done else None


def _recorded_round(run: Run) -> list[Assignment]:
    ahead = all_answered(run.folder.path, max((each.id for each in run.attempts()), default=0))
    ahead = (each for each in ahead if each.agent == "optimizer")
    first = next(ahead, None)
    return [first, *takewhile(lambda each: each.round == first.round, ahead)] if first else []


def _stopped_paying(run: Run, rounds: list[list[Attempt]]) -> str | None:
    idle = list(takewhile(lambda each: not each.promoted, map(leader_of, reversed(rounds))))
    # A round with nothing but failures counts half, as its idea has not had its chance.
    if sum(0.5 if each.route == "failed" else 1 for each in idle) >= run.settings.patience:
        return f"{len(idle)} round{'s in a row' * (len(idle) > 1)} brought no gain"
    profile = run.profile(run.best()) if rounds and run.device.present else None
    if profile and profile.at_floor:
        return "the best kernel is within 5% of the card's floor, and no slower than PyTorch"
    return None


def is_worth_repair(attempt: Attempt) -> bool:
    """Whether it failed, or would have won if its speed did not depend on the data."""
    speed = attempt.verdict.speed
    is_fragile = speed and speed.depends_on_the_data and speed.gain.standing == "faster"
    return bool(attempt.route == "failed" or is_fragile) and attempt.repairs < MAX_REPAIRS


def repair_of(fresh: Branch, failure: Attempt) -> Branch:
    parent = failure.id if failure.file else failure.parent
    return fresh | {"parent": parent, "answers": failure.id, "repairs": failure.repairs + 1}


def _techniques(run: Run) -> list[str | None]:
    """Enough different ones for the widest round: first those that the profile calls for."""
    profile, setup = run.profile(run.best()), run.judge.setup
    advised = [(each.technique, each.advice) for each in (profile.findings if profile else [])]
    fitting = ideas_for(profile.bound, setup) if profile else all_ideas(setup)
    turn = sum(len(each) for each in in_rounds(run.attempts()) if len(each) > 1) % len(fitting)
    actions: dict[str, str] = {}
    general = (_OWN_CHOICE, *fitting[turn:], *fitting[:turn], *all_ideas(setup))
    for technique, action in (*advised, *general):
        actions.setdefault(technique.lower(), f"{technique}: {action}")
    single = list(actions.values())
    return [*single, *map(" Together with ".join, combinations(single, 2))]
