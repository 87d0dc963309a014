"""The optimizer: asks a model for one attempt at a faster kernel."""

import re

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from pydantic import BaseModel

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.attempt import Attempt, Proposal
from flopsmith.agents.conversation import Conversation
from flopsmith.agents.draft import Draft
from flopsmith.agents.editing.blocks import answer_lines
from flopsmith.agents.edits import EditRefused
from flopsmith.agents.feedback.changes import classify
from flopsmith.agents.ledger import ledger
from flopsmith.agents.models import Model
from flopsmith.agents.syntax import line_of
from flopsmith.agents.wording import shortened
from flopsmith.judge.interface import Judge
from flopsmith.judge.profile import Profile
from flopsmith.judge.setup import Setup
from flopsmith.judge.verdict import Failure
from flopsmith.prompts.platform import Platform
from flopsmith.prompts.render import render

MAX_TOOL_CALLS = 8
_MAX_FEEDBACK_CHARS = 12_000
_MAX_SUMMARY_CHARS = 160
_CUT_OFF = (
    "The reply was cut off before its end, so none of it was applied. "
    "Reason more briefly, and send a smaller edit."
)


class Brief(BaseModel):
    """What the optimizer is told for one attempt."""

    source: str
    """The kernel to edit."""
    feedback: str = ""
    attempts: list[Attempt] = []
    profile: Profile | None = None
    """Of `source`."""
    repairing: bool = False
    technique: str | None = None
    """What to try, where attempts run side by side and should differ."""


def propose(model: Model, judge: Judge, brief: Brief) -> Proposal:
    draft = Draft(judge, brief.source)
    conversation = Conversation(model, draft.tools(), MAX_TOOL_CALLS)
    reply = conversation.final_reply(opening_messages(judge.setup, brief, model.takes_tools))
    try:
        if reply.cut_off:
            raise EditRefused(_CUT_OFF)
        source = draft.finished(reply.text)
        summary = _first_prose(reply)
    except EditRefused as refusal:
        if not (draft.changed and draft.passed_check):
            failure = Failure(kind="edit", message=str(refusal))
            summary = "An edit that could not be applied"
            return Proposal(source=None, failure=failure, summary=summary, usage=conversation.usage)
        # A bad last word should not cost a kernel that the judge has already passed.
        source, summary = draft.source, ""
    summary = summary or classify(brief.source, source, None, None).description
    return Proposal(source=source, summary=summary, usage=conversation.usage)


def opening_messages(setup: Setup, brief: Brief, with_tools: bool) -> list[BaseMessage]:
    """The first is the same for a whole run, so that providers can cache it."""
    system = render(
        "optimizer",
        setup=setup,
        platform=Platform.of(setup),
        tool_calls=MAX_TOOL_CALLS if with_tools else 0,
    )
    named = sorted({f.line for f in brief.profile.findings if f.line}) if brief.profile else []
    request = render(
        "attempt",
        brief=brief,
        feedback=shortened(brief.feedback, _MAX_FEEDBACK_CHARS),
        ledger=ledger(brief.attempts),
        named_lines={line: code for line in named if (code := line_of(brief.source, line))},
    )
    return [SystemMessage(system), HumanMessage(request)]


def _first_prose(reply: Reply) -> str:
    for line in answer_lines(reply.text):
        if re.match(r"```|~~~|<<<|import |from \S+ import|\"\"\"", line.strip()):
            break
        words = "".join(filter(str.isprintable, line)).strip(" #*")
        if len(words.split()) > 1:
            return words[:_MAX_SUMMARY_CHARS]
    return ""
