"""The kernel that an optimizer is working on, and the tools that act on it."""

import contextlib

from langchain_core.tools import BaseTool, StructuredTool

from flopsmith.agents.editing.blocks import Block, answer_lines, find_blocks
from flopsmith.agents.editing.refusal import NoChange
from flopsmith.agents.edits import EditRefused, apply_blocks, apply_reply
from flopsmith.agents.feedback.failures import diagnose
from flopsmith.agents.wording import describe_failure, describe_profile, describe_verdict
from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Verdict
from flopsmith.pysource.parsing import line_of
from flopsmith.pysource.protected import violation


class Draft:
    def __init__(self, judge: Judge, source: str) -> None:
        self.source = source
        self._judge = judge
        self._original = source
        self._applied: list[Block] = []
        self._verdicts: dict[str, Verdict] = {}

    @property
    def changed(self) -> bool:
        return self.source != self._original

    @property
    def passed_check(self) -> bool:
        return self.source in self._verdicts and self._verdicts[self.source].failure is None

    def tools(self) -> list[BaseTool]:
        actions = (self.apply_diff, self.check, self.profile)
        return [StructuredTool.from_function(action) for action in actions]

    def apply_diff(self, diff: str) -> str:
        """Edit the draft. `diff` is SEARCH/REPLACE blocks, or the whole file in a python fence."""
        try:
            self.source = self._within_bounds(apply_reply(self.source, diff))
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
        diagnosis = diagnose(verdict.failure, self.source, self._original)
        lines.append(describe_failure(verdict.failure))
        if code := line_of(self.source, diagnosis.line):
            lines.append(f"Look at line {diagnosis.line}: `{code}`")
        return "\n".join([*lines, diagnosis.fix])

    def profile(self) -> str:
        """Find where the draft's time goes: traffic, registers, occupancy and the bottleneck."""
        return describe_profile(self._judge.profile(self.source))

    def finished(self, answer: str) -> str:
        """The draft plus the final answer's edit."""
        return self._within_bounds(self._with_answer(answer))

    def _within_bounds(self, source: str) -> str:
        if problem := violation(self._original, source):
            raise EditRefused(f"The edit is refused: {problem}. Nothing was applied.")
        return source

    def _with_answer(self, answer: str) -> str:
        """Models often restate what they have applied."""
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
