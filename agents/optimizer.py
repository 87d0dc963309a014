"""The optimizer: asks a model for one attempt at a faster kernel."""

from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt, Proposal
from flopsmith.agents.conversation import opening_messages
from flopsmith.agents.draft import MAX_FEEDBACK_CHARS, MAX_TOOL_CALLS, Draft
from flopsmith.agents.models import Model
from flopsmith.agents.wording import describe_attempts, describe_compiled
from flopsmith.formats.task import ToBeat
from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Speed
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.units import shortened
from flopsmith.pysource.parsing import line_of
from flopsmith.tuner.config_lists import MOST_PROPOSED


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
    is_behind: bool = False
    """Whether `source` is an attempt that did not become the best kernel."""
    technique: str | None = None
    """What to try, where attempts run side by side and should differ."""
    hints: list[str] = []
    to_beat: ToBeat | None = None
    compiled: Speed | None = None
    """The start against `torch.compile`, once that is known."""


def propose(model: Model, judge: Judge, brief: Brief) -> Proposal:
    findings = brief.profile.findings if brief.profile else []
    lines = sorted({finding.line for finding in findings if finding.line})
    opening = opening_messages(
        "optimizer",
        judge.setup,
        native=False,
        tool_calls=MAX_TOOL_CALLS if model.takes_tools else 0,
        most_proposed=MOST_PROPOSED,
        brief=brief,
        feedback=shortened(brief.feedback, MAX_FEEDBACK_CHARS),
        compiled=describe_compiled(brief.compiled),
        history=describe_attempts(brief.attempts),
        named_lines={line: code for line in lines if (code := line_of(brief.source, line))},
    )
    return Draft(judge, brief.source).written_by(model, opening, parent=brief.source)
