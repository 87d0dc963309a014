"""The nodes of one attempt. Each hands its branch on with `Send`, so branches stay apart."""

from typing import Any

from langgraph.types import Command, Send

from flopsmith.agents.attempt import TUNING_MARK, Attempt, Proposal, Route, route_of
from flopsmith.agents.optimizer import Brief, propose
from flopsmith.graph.context import Run
from flopsmith.graph.publishing import expect_to_wait
from flopsmith.graph.recorded import RecordedModel, author_of
from flopsmith.graph.reviewing import review_attempt, review_translation
from flopsmith.graph.state import Branch
from flopsmith.graph.tuning import search_parameters
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.failures import Failure
from flopsmith.store.folder import ATTEMPTS
from flopsmith.store.replies import Assignment, answered
from flopsmith.tuner.tune import with_first_config

_TABLE_ROWS = 32

NODE_OF_ROUTE: dict[Route, str] = {
    "failed": "diagnose",
    "slow": "find_bottleneck",
    "good": "push_further",
}


def optimize(run: Run, branch: Branch) -> Command[Any]:
    expect_to_wait(run)
    if not run.cast.is_builtin or answered(run.folder.path, branch["id"]):
        branch = _ask_model(run, branch)
        if run.settings.width > 1:
            # The next step waits for the slowest model call. The sandbox need not.
            _verdict(run, _as_first_checked(run, branch))
        return Command(goto=Send("tune", branch))
    best = run.best(branch["round"])
    tuning = search_parameters(run, best.source, "thorough", best.source)
    if tuning.source is None:
        run.events.send("notice", text=f"The tuner found nothing faster: {tuning.summary}.")
        return Command(goto="settle")
    branch = branch | {"parent": best.id, "source": tuning.source, "summary": tuning.summary}
    return Command(goto=Send("tune", branch))


def tune(run: Run, branch: Branch) -> Command[Any]:
    """A brief search, so that a new algorithm is not judged by its first parameters."""
    source = branch["source"]
    if source is not None and run.settings.tune and not run.cast.is_builtin:
        run.events.working(f"attempt {branch['id']}: checking")
        first = _as_first_checked(run, branch)
        if (as_written := _verdict(run, first)).correct:
            tuning = search_parameters(run, source, "brief", run.best(branch["round"]).source)
            summary = f"{branch['summary']}{TUNING_MARK}{tuning.summary}]"
            tuned = branch | {"source": tuning.source, "summary": summary}
            pays = tuning.source and _verdict(run, tuned).gain > as_written.gain
            branch = tuned if pays else first
            if tuning.failed_a_check and first["source"]:  # The fault may be the kernel's own.
                run.judge.check(first["source"], run.best(branch["round"]).source, thorough=True)
    return Command(goto=Send("judge", branch))


def judge(run: Run, branch: Branch) -> Command[Any]:
    run.events.working(f"attempt {branch['id']}: judging")
    return Command(goto=Send(NODE_OF_ROUTE[route_of(_verdict(run, branch))], branch))


def give_feedback(run: Run, branch: Branch) -> dict[str, Any]:
    """The work of all three route nodes. The evaluator writes under the route's headings."""
    number, source, verdict = branch["id"], branch["source"], _verdict(run, branch)
    run.events.working(f"attempt {number}: writing feedback")
    file = f"{ATTEMPTS}/{number:03}.py"
    if source is not None:
        run.folder.write(file, source)
    model = run.cast.evaluator and RecordedModel(run.cast.evaluator, run, number, "evaluator")
    reviewer = review_translation if branch["agent"] == "translator" else review_attempt
    review = reviewer(run, model, branch["round"], branch["parent"], source, verdict)
    attempt = Attempt(
        **{name: branch[name] for name in ("id", "agent", "parent", "round", "repairs", "summary")},
        **review.model_dump(include={"feedback", "rating", "advised"}),
        route=route_of(verdict),
        file=None if source is None else file,
        verdict=verdict,
    )
    run.record(attempt)
    stored = attempt.model_dump(mode="json")
    run.events.send("attempt", attempt=stored, evaluator_fallback=review.fallback)
    return {"attempt": stored}


def _as_first_checked(run: Run, branch: Branch) -> Branch:
    if branch["source"] is None or not run.settings.tune:
        return branch
    return branch | {"source": with_first_config(run.judge, branch["source"])}


def _verdict(run: Run, branch: Branch) -> Verdict:
    """From the journal, after the first time. No checkpoint holds it, as the card may change."""
    if branch["source"] is None:
        return Verdict.refusal(Failure.of("edit", branch["refusal"]))
    if branch["agent"] == "translator":
        return run.judge.for_translations_of(run.triton_winner()).check(branch["source"])
    return run.judge.check(branch["source"], run.best(branch["round"]).source)


def _ask_model(run: Run, branch: Branch) -> Branch:
    number, best = branch["id"], run.best(branch["round"])
    run.events.working(f"attempt {number}: asking {run.cast.name}")
    # In a replay the tuner may have chosen otherwise, so the recording names the kernel to edit.
    assignment = answered(run.folder.path, number) or Assignment.model_validate(
        {**branch, "source": run.kernel(branch["parent"]).source}
    )
    model = author_of(run, assignment)
    kernels = {0, *(each.id for each in run.attempts() if each.file)}
    parent = run.kernel(assignment.parent) if assignment.parent in kernels else best
    search = run.last_search(assignment.source) or run.last_search(parent.source)
    brief = Brief(
        source=assignment.source,
        feedback=run.attempt(branch["answers"]).feedback if branch["answers"] else "",
        attempts=run.attempts(branch["round"]),
        profile=run.profile(parent),
        configs_tried=search.table(_TABLE_ROWS) if search else "",
        repairing=assignment.repairs > 0,
        technique=branch["technique"],
    )
    proposal = propose(model, run.judge.against(best.source), brief)
    return with_proposal(branch | {"parent": parent.id, "repairs": assignment.repairs}, proposal)


def with_proposal(branch: Branch, proposal: Proposal) -> Branch:
    if proposal.failure:
        branch = branch | {"refusal": proposal.failure.message}
    return branch | {"source": proposal.source, "summary": proposal.summary}
