"""The kernel that the optimizer or the translator is working on, and the tools that act on it."""

import contextlib
import re

from langchain_core.messages import BaseMessage

from flopsmith.agents.attempt import Proposal
from flopsmith.agents.conversation import final_reply
from flopsmith.agents.edit_format import EditBlock, EditRefused, NoChange, answer_lines, find_blocks
from flopsmith.agents.edits import apply_blocks, apply_reply
from flopsmith.agents.feedback.rating import rate
from flopsmith.agents.feedback.root_cause import root_cause
from flopsmith.agents.models import Model
from flopsmith.agents.wording import describe_failure, describe_profile, describe_verdict
from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.failures import Failure
from flopsmith.pysource.parsing import line_of
from flopsmith.pysource.protected import violation

MAX_TOOL_CALLS = 8
MAX_FEEDBACK_CHARS = 12_000
_MAX_SUMMARY_CHARS = 160
_CUT_OFF = (
    "The reply was cut off before its end, so none of it was applied. "
    "Reason more briefly, and send a smaller edit."
)


class Draft:
    """A source under edit. The model reads the docstrings of the three methods that are tools."""

    def __init__(self, judge: Judge, source: str) -> None:
        self.source = self._original = source
        self._judge = judge
        self._applied: list[EditBlock] = []
        self._verdicts: dict[str, Verdict] = {}

    @property
    def changed(self) -> bool:
        return self.source != self._original

    def written_by(self, model: Model, opening: list[BaseMessage], parent: str) -> Proposal:
        """One attempt. A reply with no summary gets that of its change from `parent`."""
        tools = (self.apply_diff, self.check, self.profile)
        reply = final_reply(model, opening, tools, MAX_TOOL_CALLS)
        try:
            if reply.cut_off:
                raise EditRefused(_CUT_OFF)
            source, summary = self.finished(reply.text), _first_prose(reply.text)
        except EditRefused as refusal:
            verdict = self._verdicts.get(self.source) if self.changed else None
            if verdict is None or verdict.failure:
                failure = Failure.of("edit", str(refusal))
                summary = "An edit that could not be applied"
                return Proposal(source=None, failure=failure, summary=summary)
            # A bad last word should not cost a kernel that the judge has already passed.
            source, summary = self.source, ""
        return Proposal(source=source, summary=summary or rate(parent, source).description)

    def apply_diff(self, diff: str) -> str:
        """Edit the draft. `diff` is SEARCH/REPLACE blocks, or the whole file in a python fence."""
        try:
            self.source = self._allowed(apply_reply(self.source, diff))
        except EditRefused as refusal:
            return f"Refused. {refusal}"
        self._applied += find_blocks(answer_lines(diff))
        return "Applied. Later blocks must match the draft as it is now."

    def check(self) -> str:
        """Compile the draft, compare its output with the reference on all shapes, and time it."""
        if self.source not in self._verdicts:
            self._verdicts[self.source] = self._judge.check(self.source)
        verdict = self._verdicts[self.source]
        lines = [] if self.changed else ["The draft has no edits yet: apply_diff makes them."]
        if verdict.failure is None:
            return "\n".join([*lines, describe_verdict(verdict), *verdict.warnings])
        cause = root_cause(verdict.failure, self.source, self._original)
        lines.append(describe_failure(verdict.failure))
        if code := line_of(self.source, cause.line):
            lines.append(f"Look at line {cause.line}: `{code}`")
        return "\n".join([*lines, cause.fix])

    def profile(self) -> str:
        """Find where the draft's time goes: traffic, registers, occupancy and the bottleneck."""
        return describe_profile(self._judge.profile(self.source))

    def finished(self, answer: str) -> str:
        """The draft plus the final answer's edit."""
        return self._allowed(self._with_answer(answer))

    def _allowed(self, source: str) -> str:
        """Refuses a source that changes a protected region."""
        if problem := violation(self._original, source):
            raise EditRefused(f"The edit is refused: {problem}. Nothing was applied.")
        return source

    def _with_answer(self, answer: str) -> str:
        """Applies the answer's edit, less what only restates an applied one, as models often do."""
        if not self.changed:
            return apply_reply(self.source, answer)
        with contextlib.suppress(EditRefused):
            if apply_reply(self._original, answer) == self.source:
                return self.source
        blocks = find_blocks(answer_lines(answer))
        fresh = [block for block in blocks if not any(map(block.repeats, self._applied))]
        try:
            return apply_blocks(self.source, fresh) if blocks else apply_reply(self.source, answer)
        except NoChange:
            return self.source


def _first_prose(answer: str) -> str:
    """The first line of words above the code, in which a model says what it changed."""
    for line in answer_lines(answer):
        if re.match(r"```|~~~|<<<|import |from \S+ import|\"\"\"", line.strip()):
            break
        words = "".join(filter(str.isprintable, line)).strip(" #*")
        if len(words.split()) > 1:
            return words[:_MAX_SUMMARY_CHARS]
    return ""
