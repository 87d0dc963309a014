"""The optimizer: asks a model for one attempt at a faster kernel."""

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt, Proposal
from flopsmith.agents.draft import Draft
from flopsmith.agents.drafting import MAX_FEEDBACK_CHARS, MAX_TOOL_CALLS, work_on
from flopsmith.agents.feedback.changes import classify
from flopsmith.agents.ledger import ledger
from flopsmith.agents.models import Model
from flopsmith.judge.interface import Judge
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.units import shortened
from flopsmith.prompts.platform import Platform
from flopsmith.prompts.render import render
from flopsmith.pysource.parsing import line_of
from flopsmith.tuner.tuning import MOST_PROPOSED


class Brief(BaseModel):
    """What the optimizer is told for one attempt."""

    source: str
    """The kernel to edit."""
    feedback: str = ""
    attempts: list[Attempt] = []
    profile: Profile | None = None
    """Of `source`."""
    configs_tried: str = ""
    """The table of the last parameter search on `source`."""
    repairing: bool = False
    technique: str | None = None
    """What to try, where attempts run side by side and should differ."""


def propose(model: Model, judge: Judge, brief: Brief) -> Proposal:
    def describe(source: str) -> str:
        return classify(brief.source, source, None, None).description

    opening = opening_messages(judge.setup, brief, model.takes_tools)
    return work_on(Draft(judge, brief.source), model, opening, describe)


def opening_messages(setup: Setup, brief: Brief, with_tools: bool) -> list[BaseMessage]:
    """The first is the same for a whole run, so that providers can cache it."""
    system = render(
        "optimizer",
        setup=setup,
        platform=Platform.of(setup),
        tool_calls=MAX_TOOL_CALLS if with_tools else 0,
        most_proposed=MOST_PROPOSED,
    )
    named = sorted({f.line for f in brief.profile.findings if f.line}) if brief.profile else []
    request = render(
        "attempt",
        brief=brief,
        feedback=shortened(brief.feedback, MAX_FEEDBACK_CHARS),
        ledger=ledger(brief.attempts),
        named_lines={line: code for line in named if (code := line_of(brief.source, line))},
    )
    return [SystemMessage(system), HumanMessage(request)]
