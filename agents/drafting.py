"""One attempt by a model that edits a draft: the part that the optimizer and translator share."""

import re
from collections.abc import Callable, Sequence

from langchain_core.messages import BaseMessage

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.attempt import Proposal
from flopsmith.agents.conversation import Conversation
from flopsmith.agents.draft import Draft
from flopsmith.agents.editing.blocks import answer_lines
from flopsmith.agents.edits import EditRefused
from flopsmith.agents.models import Model
from flopsmith.protocol.failures import Failure

MAX_TOOL_CALLS = 8
MAX_FEEDBACK_CHARS = 12_000
_MAX_SUMMARY_CHARS = 160
_CUT_OFF = (
    "The reply was cut off before its end, so none of it was applied. "
    "Reason more briefly, and send a smaller edit."
)


def work_on(
    draft: Draft, model: Model, opening: Sequence[BaseMessage], describe: Callable[[str], str]
) -> Proposal:
    """`describe` sums up the new source, for a reply that does not."""
    conversation = Conversation(model, draft.tools(), MAX_TOOL_CALLS)
    reply = conversation.final_reply(opening)
    try:
        if reply.cut_off:
            raise EditRefused(_CUT_OFF)
        source = draft.finished(reply.text)
        summary = _first_prose(reply)
    except EditRefused as refusal:
        if not (draft.changed and draft.passed_check):
            failure = Failure.of("edit", str(refusal))
            summary = "An edit that could not be applied"
            return Proposal(source=None, failure=failure, summary=summary)
        # A bad last word should not cost a kernel that the judge has already passed.
        source, summary = draft.source, ""
    summary = summary or describe(source)
    return Proposal(source=source, summary=summary)


def _first_prose(reply: Reply) -> str:
    for line in answer_lines(reply.text):
        if re.match(r"```|~~~|<<<|import |from \S+ import|\"\"\"", line.strip()):
            break
        words = "".join(filter(str.isprintable, line)).strip(" #*")
        if len(words.split()) > 1:
            return words[:_MAX_SUMMARY_CHARS]
    return ""
