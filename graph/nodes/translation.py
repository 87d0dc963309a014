"""The translator's rounds. They follow the optimizer's, and share its judge and its routes."""

from typing import Any

from langgraph.types import Command, Send

from flopsmith.agents import translator
from flopsmith.agents.attempt import Attempt, lags_behind_triton, route_of
from flopsmith.graph.context import Run
from flopsmith.graph.nodes.attempt import with_proposal
from flopsmith.graph.planning import is_worth_repair, repair_of
from flopsmith.graph.publishing import amend_result, expect_to_wait
from flopsmith.graph.recorded import author_of
from flopsmith.graph.reviewing import review_translation
from flopsmith.graph.state import Branch, State
from flopsmith.report.result import Translation
from flopsmith.store.folder import TRANSLATION
from flopsmith.store.replies import Assignment, all_answered, answered

_MAX_CONFIRMATIONS = 3


def translate(run: Run, branch: Branch) -> Command[Any]:
    expect_to_wait(run)
    run.events.working(f"attempt {branch['id']}: asking {run.cast.name} to translate")
    parent = run.kernel(branch["parent"]).source if branch["parent"] else ""
    assignment = answered(run.folder.path, branch["id"]) or Assignment.model_validate(
        {**branch, "source": parent}
    )
    brief = translator.TranslationBrief(
        triton_source=run.triton_winner(),
        source=assignment.source or None,
        feedback=run.attempt(branch["answers"]).feedback if branch["answers"] else "",
        attempts=run.attempts(branch["round"], "translator"),
        repairing=assignment.repairs > 0,
    )
    judge = run.judge.for_translations_of(brief.triton_source)
    proposal = translator.translate(author_of(run, assignment), judge, brief)
    return Command(goto=Send("judge", with_proposal(branch, proposal)))


def plan_translation(run: Run, state: State) -> dict[str, Any]:
    """One attempt a round. Parent 0 asks for a whole new translation."""
    for attempt in run.attempts(agent="translator"):
        _judge_on_this_card(run, attempt)
    amend_result(run)
    attempts, ranking = run.attempts(agent="translator"), _ranking(run)
    last_id = max((each.id for each in run.all_attempts()), default=0)
    recorded = (
        each for each in all_answered(run.folder.path, last_id) if each.agent == "translator"
    )
    ahead = next(recorded, None)
    if stopped := _reason_to_stop(run, attempts, ranking, has_replies=ahead is not None):
        return {"stopped": stopped, "branches": []}
    branch = Branch(
        folder=state["folder"],
        agent="translator",
        id=ahead.id if ahead else last_id + 1,
        round=len(attempts) + 1,
        parent=ranking[0].id if ranking else 0,
        answers=attempts[-1].id if attempts else None,
        repairs=0,
        technique=None,
    )
    if attempts and is_worth_repair(attempts[-1]):
        branch = repair_of(branch, attempts[-1])
    return {"stopped": None, "branches": [branch]}


def deliver(run: Run, state: State) -> dict[str, Any]:
    """Reports the fastest translation that passes again in a fresh process."""
    judge, translation = run.judge.for_translations_of(run.triton_winner()), None
    notes = amend_result(run).notes
    for attempt in _ranking(run)[:_MAX_CONFIRMATIONS]:
        source, verdict = run.kernel(attempt.id).source, attempt.verdict
        if verdict.correct:
            run.events.working(
                f"checking and timing attempt {attempt.id} again, in a fresh process"
            )
            verdict = judge.confirm(source)
        if verdict.failure is None:
            run.folder.write(TRANSLATION, source)
            translation = Translation(file=TRANSLATION, verdict=verdict, attempt=attempt.id)
            break
        notes.append(f"Attempt {attempt.id} failed when judged again: {verdict.failure.message}")
    if translation is None:
        notes.append(f"No translation passed: {state['stopped']}.")
    stopped = {} if run.settings.optimize else {"stopped": state["stopped"]}
    result = amend_result(run, status="done", translation=translation, notes=notes, **stopped)
    run.events.send("finished", stopped=result.stopped, best=result.best.attempt)
    return {"result": result.model_dump(mode="json")}


def _ranking(run: Run) -> list[Attempt]:
    passed = [each for each in run.attempts(agent="translator") if each.verdict.failure is None]
    return sorted(passed, key=lambda each: (each.verdict.gain, each.id), reverse=True)


def _reason_to_stop(
    run: Run, attempts: list[Attempt], ranking: list[Attempt], has_replies: bool
) -> str | None:
    if ranking and ranking[0].verdict.correct is None:
        return "the translation compiles, and only a GPU can say more"
    if ranking and not lags_behind_triton(ranking[0].verdict):
        return "the translation is as fast as the Triton kernel"
    if spent := run.budget.out_of_rounds(len(attempts)):
        return spent
    if run.cast.replayed:
        return run.budget.out_of_time() if has_replies else "every reply is played"
    if ranking and len(attempts) - ranking[0].round >= run.settings.patience:
        return "the translation has stopped getting faster"
    return run.budget.out_of_credit() or run.budget.out_of_time()


def _judge_on_this_card(run: Run, attempt: Attempt) -> None:
    """So a translation that was only compiled on a laptop is run once its folder reaches a GPU."""
    if attempt.file is None or attempt.verdict.failure:
        return
    source = run.kernel(attempt.id).source
    verdict = run.judge.for_translations_of(run.triton_winner()).check(source)
    if verdict != attempt.verdict:
        review = review_translation(run, None, attempt.round, attempt.parent, source, verdict)
        news = {"verdict": verdict, "route": route_of(verdict), "feedback": review.feedback}
        run.record(attempt := attempt.model_copy(update=news))
        run.events.send("attempt", attempt=attempt.model_dump(mode="json"), evaluator_fallback=None)
