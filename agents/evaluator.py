"""The evaluator. Rules decide the route, the rating and the numbers; a model may explain them.

The model's words replace the rules' explanations, less any figure or rating of its own.
"""

import re
from dataclasses import replace
from difflib import unified_diff

from flopsmith.agents.access.faults import CallFailed
from flopsmith.agents.attempt import HEADINGS, AttemptOutcome, Feedback, Review, Section
from flopsmith.agents.conversation import final_reply, opening_messages
from flopsmith.agents.edit_format import EditRefused, answer_lines
from flopsmith.agents.feedback.advice import progress_feedback
from flopsmith.agents.feedback.root_cause import failure_feedback
from flopsmith.agents.models import Model
from flopsmith.agents.wording import describe_attempts, describe_failure, describe_profile
from flopsmith.judge.interface import Judge
from flopsmith.pysource.parsing import is_native

MAX_TOOL_CALLS = 2
_UNUSABLE = "The evaluator's answer was cut off, too long, or not under the three headings."
_MAX_ANSWER_CHARS = 6000
_REMOVED = "[unverified]"

_NAMES = "|".join(sorted({heading for route in HEADINGS.values() for heading in route}))
# "ROOT CAUSE: text", with any Markdown or numbering around it, or alone on its line.
_HEADING = re.compile(
    rf"^[ #*_>\d.)-]*({_NAMES})(?: IT HAPPENED| \([^)\n]*\))?[*_]*(?:[:?]+[*_]*| - |$)",
    re.MULTILINE | re.IGNORECASE,
)
_NUMBER = r"\d+(?:[.,]\d+)*"
_RANGE = rf"{_NUMBER}(?: ?(?:-|\u2013|to) ?{_NUMBER})?"
_AFTER_CLAIM = "(?:(?<=speedup of )|(?<=speedup: )|(?<=speedup is )|(?<=gain of )|(?<=gain: ))"
_FIGURE = re.compile(
    rf"(?<![\w.]){_RANGE} ?(?:[x\u00d7](?!\w| ?\d)|(?:times|-?fold) (?=faster|slower|speed)"
    rf"|% (?=faster|slower|speed|gain|improve)|(?:[mnu\u00b5\u03bc]s|(?:micro|milli)seconds)\b)"
    rf"|{_AFTER_CLAIM}{_RANGE}[x%]?",
    re.IGNORECASE,
)
_RATING = re.compile(
    r"\b(?:rating|rated|quality)\b[\W]{0,6}(?:is |as )?(excellent|good|fair|poor)\b", re.IGNORECASE
)


def review(model: Model | None, judge: Judge, outcome: AttemptOutcome) -> Review:
    """The feedback on an attempt. Raises only for a lasting fault, such as a rejected key."""
    source, failure = outcome.source, outcome.verdict.failure
    if failure is None:
        feedback = progress_feedback(outcome, judge.setup)
    else:
        feedback = failure_feedback(outcome, failure)
    profile = outcome.next_profile if failure is None else None
    at_floor = profile and profile.at_floor and profile.basis == "measured"
    # With no kernel to read or no advice to give, a model has nothing to add.
    if model is None or source is None or at_floor:
        return feedback.as_review()
    try:
        bodies = _explanations(model, judge, outcome, source, feedback)
    except CallFailed as fault:
        return feedback.as_review(fallback=str(fault))
    if bodies is None:
        return feedback.as_review(fallback=_UNUSABLE)
    sections = tuple(
        Section(section.facts, _without_claims(body, feedback))
        for section, body in zip(feedback.sections, bodies, strict=True)
    )
    return replace(feedback, sections=sections).as_review()


def _explanations(
    model: Model, judge: Judge, outcome: AttemptOutcome, source: str, by_rule: Feedback
) -> list[str] | None:
    """What the model writes under each heading, or None if its answer is unusable."""

    def profile() -> str:
        """Find where this attempt's time goes: traffic, registers, occupancy and the bottleneck."""
        if failure := outcome.verdict.failure:
            return f"A kernel that fails has no profile. {describe_failure(failure)}"
        return describe_profile(outcome.profile or judge.profile(source))

    before, after = outcome.parent_source.split("\n"), source.split("\n")
    opening = opening_messages(
        "evaluator",
        judge.setup,
        native=is_native(source),
        headings=HEADINGS[by_rule.route],
        tool_calls=MAX_TOOL_CALLS,
        outcome=outcome,
        history=describe_attempts(outcome.attempts),
        listing="\n".join(f"{number:>3} {line}" for number, line in enumerate(after, 1)),
        diff="\n".join(unified_diff(before, after, "parent", "attempt", n=1, lineterm="")),
        draft=by_rule.as_text(),
    )
    reply = final_reply(model, opening, [profile], MAX_TOOL_CALLS)
    return None if reply.cut_off else _under_headings(reply.text, HEADINGS[by_rule.route])


def _under_headings(answer: str, headings: tuple[str, ...]) -> list[str] | None:
    try:
        text = "\n".join(answer_lines(answer))
    except EditRefused:
        return None
    if len(text) > _MAX_ANSWER_CHARS:
        return None
    text = "".join(c for c in text if c.isprintable() or c in "\n\t")
    marks = [m for m in _HEADING.finditer(text) if m[1].isupper() or m[1].upper() in headings]
    if tuple(mark[1].upper() for mark in marks) != headings:
        return None
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    bodies = [text[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
    return bodies if all(bodies) else None


def _without_claims(body: str, by_rule: Feedback) -> str:
    """Blanks each speedup, time and rating that the rules' feedback does not have."""
    known = {_canonical(found[0]) for found in _FIGURE.finditer(by_rule.as_text())}

    def figure(found: re.Match[str]) -> str:
        is_known = _canonical(found[0]) in known
        return found[0] if is_known else _REMOVED + " " * found[0].endswith(" ")

    def rating(found: re.Match[str]) -> str:
        return found[0] if found[1].title() == by_rule.rating else _REMOVED

    return _RATING.sub(rating, _FIGURE.sub(figure, body))


def _canonical(figure: str) -> str:
    """One form for equal figures, such as 1.50x and 1.5x."""
    plain = figure.lower().replace(" ", "").replace("\u00d7", "x").replace("\u00b5", "u")
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):g}", plain)
