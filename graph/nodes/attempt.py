"""The nodes of one attempt, in the order in which a reply passes through them.

`optimize` or `translate` asks for a kernel, `tune` picks its parameters, `judge` gives the verdict,
and `give_feedback` stores the attempt. Each hands its branch on by `Send`, so branches stay apart.
"""

from typing import Any

from langgraph.types import Command, Send

from flopsmith.agents import evaluator, optimizer, translator
from flopsmith.agents.access.deadline import OutOfTime
from flopsmith.agents.attempt import (
    GIVEN_ROUND,
    TUNING_MARK,
    Attempt,
    AttemptOutcome,
    Proposal,
    Review,
    Route,
    route_of,
)
from flopsmith.agents.models import Model
from flopsmith.graph.context import JudgedKernel, Run
from flopsmith.graph.peers import compiled_for_a_prompt, start_peers
from flopsmith.graph.planning import is_a_rival
from flopsmith.graph.run_models import RecordedModel
from flopsmith.graph.state import Branch, Update
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.failures import Failure
from flopsmith.store.replies import Assignment, answered
from flopsmith.store.run_folder import ATTEMPTS, BEST
from flopsmith.tuner.by_workload import join_fastest
from flopsmith.tuner.tune import with_first_config

_TABLE_ROWS = 32

NODE_OF_ROUTE: dict[Route, str] = {
    "failed": "diagnose",
    "slow": "find_bottleneck",
    "good": "push_further",
}


def optimize(run: Run, branch: Branch) -> Command[Any]:
    """Asks the model for an edit. With no model, searches the best kernel's parameters."""
    if branch["round"] == GIVEN_ROUND:
        given = branch | {"source": run.given_kernel, "summary": "The kernel given with --kernel"}
        return Command(goto=Send("tune", given))
    number, best = branch["id"], run.best(branch["round"])
    if run.models.is_builtin and not answered(run.folder.path, number):
        tuning = run.search(best.source, "thorough", best.source)
        if tuning.source is None:
            run.events.notice(f"The tuner found nothing faster: {tuning.summary}.")
            return Command(goto="settle")
        branch = branch | {"parent": best.id, "source": tuning.source, "summary": tuning.summary}
        return Command(goto=Send("tune", branch))
    run.events.working(f"attempt {number}: asking {run.models.name}")
    branch, source, author = _assign(run, branch, run.kernel(branch["parent"]).source)
    parent = run.kernel(branch["parent"])
    search = run.last_search(source) or run.last_search(parent.source)
    brief = optimizer.Brief(
        source=source,
        feedback=run.attempt(branch["answers"]).feedback if branch["answers"] else "",
        attempts=run.attempts(before=branch["round"]),
        profile=run.profile(parent),
        configs_tried=search.table(_TABLE_ROWS) if search else "",
        repairing=branch["repairs"] > 0,
        is_behind=parent.id != best.id,
        technique=branch["technique"],
        hints=branch["hints"],
        to_beat=run.manifest.task.to_beat,
        compiled=compiled_for_a_prompt(run, number),
    )
    try:
        proposal = optimizer.propose(author, run.judge.against(best.source), brief)
    except OutOfTime:
        return Command(goto="settle")
    if proposal.source is not None and run.settings.width > 1:
        # The next node waits for the round's slowest model call. The sandbox can begin now.
        run.judge.check(_before_tuning(run, proposal.source), best.source)
    return Command(goto=Send("tune", _with_proposal(branch, proposal)))


def translate(run: Run, branch: Branch) -> Command[Any]:
    """Asks the model for a translation of the Triton winner, or for an edit of an earlier one."""
    run.events.working(f"attempt {branch['id']}: asking {run.models.name} to translate")
    parent = run.kernel(branch["parent"]).source if branch["parent"] else ""
    branch, source, author = _assign(run, branch, parent)
    brief = translator.TranslationBrief(
        triton_source=run.folder.read(BEST),
        source=source or None,
        feedback=run.attempt(branch["answers"]).feedback if branch["answers"] else "",
        attempts=run.attempts("translator", branch["round"]),
        repairing=branch["repairs"] > 0,
        hints=branch["hints"],
    )
    try:
        proposal = translator.translate(author, run.judge_for("translator"), brief)
    except OutOfTime:
        return Command(goto="settle")
    return Command(goto=Send("judge", _with_proposal(branch, proposal)))


def tune(run: Run, branch: Branch) -> Command[Any]:
    """A brief search, so that a new algorithm is not judged by its first parameters."""
    start_peers(run)  # A run that is resumed in mid-round has not passed `baseline`.
    source = branch["source"]
    is_tuned = run.models.is_builtin and branch["round"] != GIVEN_ROUND
    if source is not None and run.settings.tune and not is_tuned:
        branch = _tuned(run, branch, source)
    if branch["source"] is not None and len(run.judge.setup.workloads) > 1:
        branch = _joined_with_best(run, branch, branch["source"])
    return Command(goto=Send("judge", branch))


def _joined_with_best(run: Run, branch: Branch, source: str) -> Branch:
    """A kernel that wins at some shapes and loses at others keeps the best one for those."""
    best = run.best(branch["round"]).source
    speed = run.judge.check(source, best).speed
    if speed is None or speed.is_barred or not speed.losses:
        return branch
    gains = [
        min(at.score, at.gain.score) if at.is_a_loss else at.gain.score for at in speed.workloads
    ]
    joined = join_fastest(run.judge.setup, best, {source: gains})
    if joined is None or not run.judge.check(joined[0], best).beats_best:
        return branch
    losses = ", ".join(f"{at.gain.score:.2f}x at {at.label}" for at in speed.losses)
    summary = f"{branch['summary']}{TUNING_MARK}joined with the best kernel, being {losses}]"
    return branch | {"source": joined[0], "summary": summary}


def _tuned(run: Run, branch: Branch, source: str) -> Branch:
    run.events.working(f"attempt {branch['id']}: checking")
    untuned, best = _before_tuning(run, source), run.best(branch["round"]).source
    if (as_written := run.judge.check(untuned, best)).correct:
        tuning = run.search(source, "brief", best)
        branch = branch | {"source": untuned}
        if tuning.source and _rank(run.judge.check(tuning.source, best)) > _rank(as_written):
            summary = f"{branch['summary']}{TUNING_MARK}{tuning.summary}]"
            branch = branch | {"source": tuning.source, "summary": summary}
        if tuning.failed_a_check:  # The fault may be the kernel's own.
            run.judge.check(untuned, best, thorough=True)
    return branch


def _rank(verdict: Verdict) -> tuple[float, float]:
    """Of two kernels that cannot win as they are, the faster is the one to repair."""
    return verdict.gain, verdict.speed.speedup if verdict.speed else 0


def judge(run: Run, branch: Branch) -> Command[Any]:
    """Gives the attempt its verdict, which chooses the route."""
    run.events.working(f"attempt {branch['id']}: judging")
    verdict = _verdict_on(run, branch)
    judged = branch | {"verdict": verdict.model_dump(mode="json"), "terms": run.journal.terms}
    return Command(goto=Send(NODE_OF_ROUTE[route_of(verdict)], judged))


def give_feedback(run: Run, branch: Branch) -> Update:
    """The work of all three route nodes. The evaluator writes under the route's headings."""
    number, source = branch["id"], branch["source"]
    if branch.get("terms") == run.journal.terms:
        verdict = Verdict.model_validate(branch["verdict"])
    else:  # The run has been resumed since, on another card or with another --timeout.
        verdict = _verdict_on(run, branch)
    run.events.working(f"attempt {number}: writing feedback")
    file = f"{ATTEMPTS}/{number:03}.py"
    if source is not None:
        run.folder.write(file, source)
    attempt = Attempt(
        **{name: branch[name] for name in ("id", "agent", "parent", "round", "repairs", "summary")},
        route=route_of(verdict),
        file=None if source is None else file,
        verdict=verdict,
        feedback="",
        hints=branch.get("hints", []),
    )
    model = run.models.evaluator and RecordedModel(run.models.evaluator, run, number, "evaluator")
    review = _review(run, model, attempt, source)
    attempt = attempt.model_copy(update=review.model_dump(exclude={"fallback"}))
    run.record(attempt)
    stored = attempt.model_dump(mode="json")
    run.events.send("attempt", attempt=stored, evaluator_fallback=review.fallback)
    return {"attempt": stored}


def judge_again(run: Run, attempt: Attempt) -> Attempt:
    """Stores an attempt anew, with its verdict on this card and feedback by the rules."""
    source = run.kernel(attempt.id).source
    verdict = run.judge_for(attempt.agent, attempt.round).check(source)
    attempt = attempt.model_copy(update={"verdict": verdict, "route": route_of(verdict)})
    review = _review(run, None, attempt, source)
    # Kept when it fails here: a rating marks a kernel that has passed on some card.
    review.rating = review.rating or attempt.rating
    run.record(attempt := attempt.model_copy(update=review.model_dump(exclude={"fallback"})))
    return attempt


def _assign(run: Run, branch: Branch, parent_source: str) -> tuple[Branch, str, RecordedModel]:
    """The branch as its author is asked it, the kernel to edit, and the author."""
    # In a replay the tuner may have chosen otherwise, so the stored reply names the kernel to edit.
    assignment = answered(run.folder.path, branch["id"]) or Assignment.model_validate(
        {**branch, "source": parent_source, "hints": run.hints}
    )
    author = RecordedModel(run.models.author, run, branch["id"], "author")
    author.assign(assignment)
    kernels = {0, *(attempt.id for attempt in run.attempts(branch["agent"]) if attempt.file)}
    parent = assignment.parent if assignment.parent in kernels else branch["parent"]
    branch = branch | {"parent": parent, "repairs": assignment.repairs, "hints": assignment.hints}
    return branch, assignment.source, author


def _with_proposal(branch: Branch, proposal: Proposal) -> Branch:
    if proposal.failure:
        branch = branch | {"refusal": proposal.failure.message}
    return branch | {"source": proposal.source, "summary": proposal.summary}


def _before_tuning(run: Run, source: str) -> str:
    """What is checked before a search: of a list of autotune configs, only the first."""
    return with_first_config(run.judge, source) if run.settings.tune else source


def _verdict_on(run: Run, branch: Branch) -> Verdict:
    if branch["source"] is None:
        return Verdict.refusal(Failure.of("edit", branch["refusal"]))
    return run.judge_for(branch["agent"], branch["round"]).check(branch["source"])


def _review(run: Run, model: Model | None, attempt: Attempt, source: str | None) -> Review:
    """Gathers the facts about an attempt for the evaluator. With no model, the rules write."""
    verdict, is_triton = attempt.verdict, attempt.agent == "optimizer"
    parent = run.kernel(attempt.parent) if is_triton or attempt.parent else None
    outcome = AttemptOutcome(
        source=source,
        parent_source=parent.source if parent else run.folder.read(BEST),
        verdict=verdict,
        attempts=run.attempts(attempt.agent, attempt.round),
    )
    best = run.best(attempt.round) if is_triton else None
    if parent and best and source is not None and verdict.failure is None:
        # A repair is measured by the last working kernel in its line.
        while parent.verdict.failure and parent.id:
            parent = run.kernel(run.attempt(parent.id).parent)
        outcome.parent_source = parent.source
        outcome.profile = run.profile(JudgedKernel(attempt.id, source, verdict))
        outcome.parent_profile = run.profile(parent)
        goes_on = verdict.beats_best or is_a_rival(attempt, source, best)
        outcome.best_profile = None if goes_on else run.profile(best)
    if parent and (speed := verdict.speed) and (before := parent.verdict.speed):
        # Against the best kernel, the two were timed side by side.
        is_paired = best is not None and parent.id == best.id
        outcome.step = speed.gain.speedup if is_paired else speed.speedup / before.speedup
    return evaluator.review(model, run.judge_for(attempt.agent, attempt.round), outcome)
