"""The nodes of one attempt. Each hands its branch on with `Send`, so branches stay apart."""

from typing import Any

from langgraph.types import Command, Send

from flopsmith.agents.attempt import Attempt, Proposal, Route, route_of
from flopsmith.agents.optimizer import Brief, propose
from flopsmith.agents.tuner import tune as tuner
from flopsmith.agents.tuner.tuning import Tuning
from flopsmith.graph.context import Run
from flopsmith.graph.reviewing import review_attempt
from flopsmith.graph.stand_ins import ManualModel, ReplayModel
from flopsmith.graph.state import Branch
from flopsmith.graph.store.folder import ATTEMPTS
from flopsmith.graph.store.replies import find_recording
from flopsmith.graph.tracing import traced
from flopsmith.judge.verdict import Verdict

NODE_OF_ROUTE: dict[Route, str] = {
    "failed": "diagnose",
    "slow": "find_bottleneck",
    "good": "push_further",
}


def optimize(run: Run, branch: Branch) -> Command[Any]:
    if run.cast.is_builtin:
        tuning = search_parameters(run, run.kernel(branch["parent"]).source, "thorough")
        if tuning.source is None:
            run.events.send("notice", text=f"The tuner found nothing faster: {tuning.summary}")
            return Command(goto="settle")
        proposal = Proposal(source=tuning.source, summary=tuning.summary)
    else:
        run.events.working(f"attempt {branch['id']}: asking {run.cast.name}")
        proposal = _ask_model(run, branch)
    branch = branch | {"source": proposal.source, "summary": proposal.summary}
    if proposal.failure:
        branch["verdict"] = Verdict.refusal(proposal.failure).model_dump(mode="json")
    return Command(goto=Send("tune", branch))


def tune(run: Run, branch: Branch) -> Command[Any]:
    """A brief search, so that a new algorithm is not judged by its first parameters."""
    source = branch["source"]
    if source is not None and run.settings.tune and not run.cast.is_builtin:
        run.events.working(f"attempt {branch['id']}: checking")
        if run.judge.check(source, run.best().source).correct:
            tuning = search_parameters(run, source, "brief")
            if tuning.source:
                summary = f"{branch['summary']} [tuned: {tuning.summary}]"
                branch = branch | {"source": tuning.source, "untuned": source, "summary": summary}
    return Command(goto=Send("judge", branch))


def judge(run: Run, branch: Branch) -> Command[Any]:
    source = branch["source"]
    if source is None:
        verdict = Verdict.model_validate(branch["verdict"])
    else:
        run.events.working(f"attempt {branch['id']}: judging")
        best = run.best().source
        verdict = run.judge.check(source, best)
        if untuned := branch.get("untuned"):
            as_written = run.judge.check(untuned, best)
            if _speedup(as_written) > _speedup(verdict):
                summary = branch["summary"].rpartition(" [tuned: ")[0]
                verdict, branch = as_written, branch | {"source": untuned, "summary": summary}
    branch = branch | {"verdict": verdict.model_dump(mode="json")}
    return Command(goto=Send(NODE_OF_ROUTE[route_of(verdict)], branch))


def give_feedback(run: Run, branch: Branch) -> dict[str, Any]:
    """The work of all three route nodes. The evaluator writes under the route's headings."""
    number, source, verdict = (
        branch["id"],
        branch["source"],
        Verdict.model_validate(branch["verdict"]),
    )
    run.events.working(f"attempt {number}: writing feedback")
    file = None if source is None else f"{ATTEMPTS}/{number:03}.py"
    if file and source is not None:
        run.folder.write(file, source)
    model = run.cast.evaluator and run.recorded(run.cast.evaluator, number, "evaluator")
    review = review_attempt(run, model, branch["round"], branch["parent"], source, verdict)
    attempt = Attempt(
        **{name: branch[name] for name in ("id", "parent", "round", "repairs", "summary")},
        **review.model_dump(include={"feedback", "rating", "advised"}),
        route=route_of(verdict),
        file=file,
        verdict=verdict,
    )
    run.record(attempt)
    stored = attempt.model_dump(mode="json")
    run.events.send("attempt", attempt=stored, evaluator_fallback=review.fallback)
    return {"attempt": stored}


def search_parameters(run: Run, source: str, effort: tuner.Effort) -> Tuning:
    judge = run.judge.against(run.best().source)

    def search() -> Tuning:
        tuning = tuner.tune(
            judge, source, effort, lambda text: run.events.working(f"tuner: {text}")
        )
        run.events.send(
            "tuned", effort=effort, **tuning.model_dump(mode="json", exclude={"source"})
        )
        return tuning

    inputs = {"kernel": source, "effort": effort}
    return judge.once("tune", [source, effort], Tuning, lambda: traced("tuner", inputs, search))


def _ask_model(run: Run, branch: Branch) -> Proposal:
    number, parent = branch["id"], run.kernel(branch["parent"])
    source, model = parent.source, run.cast.optimizer or ManualModel(run.folder, number)
    if run.cast.replayed and (recording := find_recording(run.cast.replayed, number)):
        # The tuner may have chosen otherwise this time, and an edit fits only its own kernel.
        source = recording.source or source
        own = find_recording(run.folder.path, number)
        model = ReplayModel(recording, already_given=len(own.replies) if own else 0)
    recorded = run.recorded(model, number, "optimizer")
    recorded.note_subject(source)
    brief = Brief(
        source=source,
        feedback=run.attempt(branch["answers"]).feedback if branch["answers"] else "",
        attempts=run.attempts(branch["round"]),
        profile=run.profile(parent),
        repairing=branch["repairs"] > 0,
        technique=branch["technique"],
    )
    return propose(recorded, run.judge.against(run.best().source), brief)


def _speedup(verdict: Verdict) -> float:
    if not verdict.correct:
        return -1.0
    return verdict.speed.speedup if verdict.speed else 0.0
