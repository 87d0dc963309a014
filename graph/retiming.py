"""Times from one card say nothing about another, so a run that has moved is timed again."""

from flopsmith.agents.attempt import Attempt, in_rounds, route_of
from flopsmith.graph.context import Run
from flopsmith.graph.publishing import publish
from flopsmith.graph.reviewing import review_attempt
from flopsmith.graph.tuning import tune_start

_MOVED = "The card, torch or Triton has changed, so the kernels are timed again."


def retime_if_moved(run: Run) -> None:
    """The translator's attempts wait until the Triton kernel that they are held to is known."""
    if run.attempts() and run.manifest.device != run.device:
        run.events.send("notice", text=_MOVED)
        run.folder.amend(device=None)  # Stopped half-way, the times are of neither card.
        tune_start(run)
        for siblings in in_rounds(run.attempts()):
            for attempt in siblings:
                if attempt.file and (attempt.verdict.failure is None or attempt.rating):
                    _retime(run, attempt)
            run.promote(siblings[0].round)
        publish(run, run.best())
    run.folder.amend(device=run.device)


def _retime(run: Run, attempt: Attempt) -> None:
    run.events.working(f"timing attempt {attempt.id} again")
    source = run.kernel(attempt.id).source
    verdict = run.judge.check(source, run.best(attempt.round).source)
    review = review_attempt(run, None, attempt.round, attempt.parent, source, verdict)
    changes = {
        "verdict": verdict,
        "route": route_of(verdict),
        "feedback": review.feedback,
        "advised": review.advised,
        # Kept when it fails here: a rating marks a kernel that has passed on some card.
        "rating": review.rating or attempt.rating,
    }
    run.record(attempt.model_copy(update=changes))
