"""The translator: asks a model for one attempt at a Triton kernel in CUDA that HIP builds too."""

from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt, Proposal
from flopsmith.agents.conversation import opening_messages
from flopsmith.agents.draft import MAX_FEEDBACK_CHARS, MAX_TOOL_CALLS, Draft
from flopsmith.agents.models import Model
from flopsmith.agents.wording import describe_attempts
from flopsmith.judge.interface import Judge
from flopsmith.profiler.units import shortened
from flopsmith.prompts.render import quoted_file

EXAMPLES = ("squared_difference", "row_norm")


class TranslationBrief(BaseModel):
    """What the translator is told for one attempt."""

    triton_source: str
    source: str | None = None
    """The translation to edit. None asks for a whole new one."""
    feedback: str = ""
    attempts: list[Attempt] = []
    repairing: bool = False
    hints: list[str] = []


def translate(model: Model, judge: Judge, brief: TranslationBrief) -> Proposal:
    opening = opening_messages(
        "translator",
        judge.setup,
        native=True,
        tool_calls=MAX_TOOL_CALLS if model.takes_tools else 0,
        examples=EXAMPLES,
        brief=brief,
        feedback=shortened(brief.feedback, MAX_FEEDBACK_CHARS),
        history=describe_attempts(brief.attempts),
    )
    # Begun from the template, so that a reply is held to being a whole file with an entry point.
    draft = Draft(judge, brief.source or quoted_file("translator/template.py"))
    return draft.written_by(model, opening, parent=brief.source or brief.triton_source)
