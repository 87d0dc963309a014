"""The translator: asks a model for one attempt at a Triton kernel in CUDA that HIP builds too."""

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt, Proposal
from flopsmith.agents.draft import Draft
from flopsmith.agents.drafting import MAX_FEEDBACK_CHARS, MAX_TOOL_CALLS, work_on
from flopsmith.agents.feedback.native_progress import native_change
from flopsmith.agents.ledger import ledger
from flopsmith.agents.models import Model
from flopsmith.judge.interface import Judge
from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.units import shortened
from flopsmith.prompts.platform import Platform
from flopsmith.prompts.render import quoted_file, render

EXAMPLES = ("squared_difference", "row_norm")


class TranslationBrief(BaseModel):
    """What the translator is told for one attempt."""

    triton_source: str
    source: str | None = None
    """The translation to edit. None asks for a whole new one."""
    feedback: str = ""
    attempts: list[Attempt] = []
    repairing: bool = False


def translate(model: Model, judge: Judge, brief: TranslationBrief) -> Proposal:
    def describe(source: str) -> str:
        return native_change(brief.source or brief.triton_source, source).description

    # Begun from the template, so that a reply is held to being a whole file with an entry point.
    draft = Draft(judge, brief.source or quoted_file("translator/template.py"))
    return work_on(draft, model, opening_messages(judge.setup, brief, model.takes_tools), describe)


def opening_messages(setup: Setup, brief: TranslationBrief, with_tools: bool) -> list[BaseMessage]:
    """The first is the same for a whole run, so that providers can cache it."""
    system = render(
        "translator",
        setup=setup,
        platform=Platform.of(setup),
        native=True,
        examples=EXAMPLES,
        tool_calls=MAX_TOOL_CALLS if with_tools else 0,
    )
    request = render(
        "translator/attempt",
        brief=brief,
        feedback=shortened(brief.feedback, MAX_FEEDBACK_CHARS),
        ledger=ledger(brief.attempts),
    )
    return [SystemMessage(system), HumanMessage(request)]
