"""The evaluator. Rules decide the route, the rating and the numbers; a model may explain them."""

from difflib import unified_diff

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from langchain_core.tools import BaseTool, StructuredTool

from flopsmith.agents.access.faults import CallFailed
from flopsmith.agents.attempt import Review
from flopsmith.agents.conversation import Conversation
from flopsmith.agents.feedback.failures import failure_feedback
from flopsmith.agents.feedback.layout import HEADINGS, Feedback
from flopsmith.agents.feedback.native_mistakes import is_native
from flopsmith.agents.feedback.outcome import Outcome
from flopsmith.agents.feedback.progress import progress_feedback
from flopsmith.agents.feedback.vetting import with_answer
from flopsmith.agents.ledger import ledger
from flopsmith.agents.models import Model
from flopsmith.agents.wording import describe_failure, describe_profile
from flopsmith.judge.interface import Judge
from flopsmith.profiler.roofline import Setup
from flopsmith.prompts.platform import Platform
from flopsmith.prompts.render import render

__all__ = ["Outcome", "review"]

MAX_TOOL_CALLS = 2
_UNUSABLE = "The evaluator's answer was cut off, too long, or not under the three headings."


def review(model: Model | None, judge: Judge, outcome: Outcome) -> Review:
    """Raises only for faults that will not pass, such as a rejected key."""
    failure = outcome.verdict.failure
    if failure is None:
        feedback = progress_feedback(outcome, judge.setup)
    else:
        feedback = failure_feedback(outcome, failure)
    profile = outcome.next_profile if failure is None else None
    at_floor = profile and profile.at_floor and profile.basis == "measured"
    # With no kernel to read or no advice to give, a model has nothing to add.
    if model is None or outcome.source is None or at_floor:
        return _as_review(feedback)
    tool = _profile_tool(judge, outcome, outcome.source)
    conversation = Conversation(model, [tool], MAX_TOOL_CALLS)
    messages = _opening_messages(judge.setup, outcome, outcome.source, feedback)
    try:
        reply = conversation.final_reply(messages)
    except CallFailed as fault:
        return _as_review(feedback, fallback=str(fault))
    explained = None if reply.cut_off else with_answer(feedback, reply.text)
    if explained is None:
        return _as_review(feedback, fallback=_UNUSABLE)
    return _as_review(explained)


def _as_review(feedback: Feedback, fallback: str | None = None) -> Review:
    return Review(
        feedback=feedback.as_text(),
        rating=feedback.rating,
        advised=feedback.advised,
        fallback=fallback,
    )


def _profile_tool(judge: Judge, outcome: Outcome, source: str) -> BaseTool:
    def profile() -> str:
        """Find where this attempt's time goes: traffic, registers, occupancy and the bottleneck."""
        if failure := outcome.verdict.failure:
            return f"A kernel that fails has no profile. {describe_failure(failure)}"
        return describe_profile(outcome.profile or judge.profile(source))

    return StructuredTool.from_function(profile)


def _opening_messages(
    setup: Setup, outcome: Outcome, source: str, draft: Feedback
) -> list[BaseMessage]:
    system = render(
        "evaluator",
        setup=setup,
        platform=Platform.of(setup),
        native=is_native(source),
        headings=HEADINGS[draft.route],
        tool_calls=MAX_TOOL_CALLS,
    )
    before, after = outcome.parent_source.split("\n"), source.split("\n")
    request = render(
        "review",
        outcome=outcome,
        ledger=ledger(outcome.attempts),
        listing="\n".join(f"{number:>3} {line}" for number, line in enumerate(after, 1)),
        diff="\n".join(unified_diff(before, after, "parent", "attempt", n=1, lineterm="")),
        draft=draft.as_text(),
    )
    return [SystemMessage(system), HumanMessage(request)]
