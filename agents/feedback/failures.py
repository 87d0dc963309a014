"""Feedback by rule on a failed attempt."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from flopsmith.agents.feedback.layout import Feedback, Section
from flopsmith.agents.feedback.mistakes import GENERAL, KNOWN, Mistake
from flopsmith.agents.feedback.native_mistakes import NATIVE_GENERAL, NATIVE_KNOWN, is_native
from flopsmith.agents.feedback.outcome import Outcome
from flopsmith.agents.feedback.suspects import suspicious_lines
from flopsmith.agents.wording import describe_verdict
from flopsmith.profiler.units import shortened
from flopsmith.protocol.failures import Failure, FailureKind
from flopsmith.pysource.parsing import line_of

_MAX_MESSAGE_CHARS = 3500
_MAX_QUOTED_LINES = 6


@dataclass(frozen=True)
class Diagnosis:
    line: int | None
    fix: str
    why: str


def failure_feedback(outcome: Outcome, failure: Failure) -> Feedback:
    source = outcome.source or ""
    diagnosis = diagnose(failure, source, outcome.parent_source)
    cause = [shortened(failure.message, _MAX_MESSAGE_CHARS)]
    if diagnosis.line is not None:
        lead = "At" if diagnosis.line == failure.line else "Most likely at"
        cause.append(f"{lead} line {diagnosis.line}: `{line_of(source, diagnosis.line)}`")
    is_edit = source and is_native(source) == is_native(outcome.parent_source)
    changes = _changes(outcome.parent_source, source) if is_edit and not failure.line else ""
    sections = (
        Section("\n".join(cause), changes),
        Section(explanation=diagnosis.fix),
        Section(explanation=diagnosis.why),
    )
    return Feedback("failed", describe_verdict(outcome.verdict), sections)


def diagnose(failure: Failure, source: str, parent_source: str) -> Diagnosis:
    lacks_native_code = failure.kind == "rule" and "native code" in failure.message
    if is_native(source) or lacks_native_code:
        return _diagnose_native(failure, source)
    mistake = _recognise(failure, KNOWN, GENERAL)
    if failure.kind == "edit" or not source:
        return Diagnosis(None, mistake.fix, mistake.why)
    changed, _ = _compare(parent_source, source)
    hints = suspicious_lines(source, changed) if failure.kind == "mismatch" else {}
    line = failure.line if line_of(source, failure.line) is not None else None
    line = line or _matching_line(mistake, source, changed) or next(iter([*hints, *changed]), None)
    fixes = [f"Check line {number}. {hint}" for number, hint in hints.items()]
    if line and mistake.rewrite and (code := mistake.rewrite(_statement(source, line, failure))):
        fixes.append(f"Write `{code}`")
    return Diagnosis(line, "\n".join([*fixes, mistake.fix]), mistake.why)


def _diagnose_native(failure: Failure, source: str) -> Diagnosis:
    mistake = _recognise(failure, NATIVE_KNOWN, NATIVE_GENERAL)
    code = line_of(source, failure.line)
    # A kernel's fault is raised in Python, by a line that has no part in it.
    is_relayed = code is None or code.startswith(("raise ", "launcher = ", "error = launcher("))
    line = _matching_line(mistake, source, []) if is_relayed else failure.line
    return Diagnosis(line, mistake.fix, mistake.why)


def _recognise(
    failure: Failure, known: tuple[Mistake, ...], general: dict[FailureKind, Mistake]
) -> Mistake:
    message = shortened(failure.message, _MAX_MESSAGE_CHARS)
    for mistake in known:
        if failure.kind in mistake.kinds and re.search(mistake.message, message):
            return mistake
    return general[failure.kind]


def _matching_line(mistake: Mistake, source: str, changed: list[int]) -> int | None:
    if mistake.code is None:
        return None
    lines = [line.partition("#")[0][:400] for line in source.split("\n")]
    numbers = [*changed, *range(1, len(lines) + 1)]
    return next((n for n in numbers if re.search(mistake.code, lines[n - 1])), None)


def _statement(source: str, line: int, failure: Failure) -> str:
    """The source from `line` on, or from the `def` if the error is inside a long signature."""
    lines = source.split("\n")
    start = line - 1
    while failure.kind == "syntax" and start > 0 and not lines[start].lstrip().startswith("def "):
        start -= 1
    return "\n".join(lines[start : line + 60])


def _compare(parent: str, source: str) -> tuple[list[int], list[str]]:
    """The numbers of the new lines of code, and the text of the lines that are gone."""
    old, new = ([line.rstrip() for line in text.split("\n")] for text in (parent, source))
    added: list[int] = []
    removed: list[str] = []
    for tag, old_start, old_end, start, end in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            added += [row + 1 for row in range(start, end) if _is_code(new[row])]
            removed += [line.strip()[:200] for line in old[old_start:old_end] if _is_code(line)]
    return added, removed


def _is_code(line: str) -> bool:
    code = line.partition("#")[0].strip()
    return bool(code) and not code.startswith('"""')


def _changes(parent: str, source: str) -> str:
    added, removed = _compare(parent, source)
    lines = [f"  line {n}: `{line_of(source, n)}`" for n in added[:_MAX_QUOTED_LINES]]
    if len(added) > _MAX_QUOTED_LINES:
        lines.append(f"  and {len(added) - _MAX_QUOTED_LINES} more lines")
    elif len(removed) <= _MAX_QUOTED_LINES:
        lines += [f"  removed: `{code}`" for code in removed]
    return "\n".join(["What changed from its parent:", *lines]) if lines else ""
