"""Gathers the facts about an attempt and has the evaluator review it."""

from flopsmith.agents.attempt import AttemptOutcome, Review
from flopsmith.agents.evaluator import review
from flopsmith.agents.models import Model
from flopsmith.graph.context import Kernel, Run
from flopsmith.judge.verdict import Verdict


def review_attempt(
    run: Run, model: Model | None, round_: int, parent_id: int, source: str | None, verdict: Verdict
) -> Review:
    parent, best = run.kernel(parent_id), run.best(round_)
    outcome = AttemptOutcome(
        source=source, parent_source=parent.source, verdict=verdict, attempts=run.attempts(round_)
    )
    if source is not None and verdict.failure is None:
        # A repair is measured by the last working kernel in its line.
        while parent.verdict.failure and parent.id:
            parent = run.kernel(run.attempt(parent.id).parent)
        outcome.parent_source = parent.source
        outcome.step = _step(verdict, parent, best)
        outcome.profile = run.profile(Kernel(-1, source, verdict))
        outcome.parent_profile = run.profile(parent)
        outcome.best_profile = None if verdict.beats_best else run.profile(best)
    return review(model, run.judge.against(best.source), outcome)


def review_translation(
    run: Run, model: Model | None, round_: int, parent_id: int, source: str | None, verdict: Verdict
) -> Review:
    triton, parent = run.triton_winner(), run.kernel(parent_id) if parent_id else None
    outcome = AttemptOutcome(
        source=source,
        parent_source=parent.source if parent else triton,
        verdict=verdict,
        attempts=run.attempts(round_, "translator"),
    )
    if parent and parent.verdict.speed and verdict.speed:
        outcome.step = verdict.speed.speedup / parent.verdict.speed.speedup
    return review(model, run.judge.for_translations_of(triton), outcome)


def _step(verdict: Verdict, parent: Kernel, best: Kernel) -> float | None:
    speed, before = verdict.speed, parent.verdict.speed
    if speed is None or before is None:
        return None
    if parent.id == best.id:
        return speed.gain.speedup
    return speed.speedup / before.speedup
