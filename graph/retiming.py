"""Times from one card say nothing about another, so a run that has moved is timed again."""

from flopsmith.agents.attempt import route_of
from flopsmith.graph.context import Run
from flopsmith.graph.reviewing import review_attempt


def retime_if_moved(run: Run) -> None:
    before, now = run.manifest.device, run.device
    if before and (before.name, before.target, before.present) != (
        now.name,
        now.target,
        now.present,
    ):
        run.events.send("notice", text=f"The run was on {before}. Its kernels are timed again.")
        _retime(run)
        run.publish(run.best())
    if before != now:
        run.folder.amend(device=now)


def _retime(run: Run) -> None:
    ran = [each for each in run.attempts() if each.file and each.verdict.failure is None]
    for attempt in ran:
        run.record(attempt.model_copy(update={"promoted": False}))
    for attempt in ran:
        run.events.working(f"timing attempt {attempt.id} again")
        source = run.kernel(attempt.id).source
        verdict = run.judge.check(source, run.best().source)
        review = review_attempt(run, None, attempt.round, attempt.parent, source, verdict)
        changes = {"verdict": verdict, "route": route_of(verdict), "promoted": verdict.beats_best}
        kept = review.model_dump(include={"feedback", "rating", "advised"})
        run.record(attempt.model_copy(update=changes | kept))
