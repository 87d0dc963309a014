"""Feedback by rule on a failed attempt: the line at fault, its fix, and the reason."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from flopsmith.agents.attempt import AttemptOutcome, Feedback, Section
from flopsmith.agents.feedback.mistakes import GENERAL, IMPRECISE, KNOWN, Mistake
from flopsmith.agents.feedback.native_mistakes import NATIVE_GENERAL, NATIVE_KNOWN
from flopsmith.agents.feedback.training_mistakes import TRAINING_KNOWN, WRONG_GRADIENT
from flopsmith.agents.wording import describe_verdict
from flopsmith.profiler.units import shortened
from flopsmith.protocol.failures import Failure, FailureKind
from flopsmith.pysource.parsing import is_native, line_of

_MAX_MESSAGE_CHARS = 3500
_MAX_QUOTED_LINES = 6


@dataclass(frozen=True)
class _Risk:
    """Code that often explains a wrong output, which raises no error to go by."""

    line: str
    """A pattern for one changed line."""
    hint: str
    context: str = ""
    """A pattern that the file must hold too."""
    unless: str | None = None
    is_slight: bool = False
    """Whether it can leave a result close to the right one."""


_RISKS = (
    _Risk(
        line=r"@triton\.autotune|tl\.atomic_add",
        context=r"(?s)@triton\.autotune.*tl\.atomic_add",
        unless="reset_to_zero|restore_value",
        hint="Autotuning repeats the atomic adds: name that buffer in `reset_to_zero`.",
    ),
    _Risk(
        line=r"tl\.atomic_add",
        unless=r"torch\.zeros|new_zeros|zero_\(",
        hint="Atomic adds need a buffer that is zeroed in every call.",
    ),
    _Risk(
        line=r"other ?= ?0(\.0*)?\b(?!\.)",
        context=r"tl\.(max|min)\(",
        hint='Masked lanes filled with 0 take part in a maximum or minimum: use `-float("inf")` '
        'or `float("inf")` there.',
    ),
    _Risk(
        line=r"tl\.zeros\(.*float16|out_dtype ?= ?tl\.float16",
        hint="A 16-bit accumulator loses too much: make it `tl.float32`.",
        is_slight=True,
    ),
    _Risk(
        line=r"tl\.(load|store)\([^,]*\)$|tl\.store\([^,]*,[^,]*\)$",
        hint="This access has no mask: add one if a ragged shape can take it past an edge.",
    ),
    _Risk(
        line=r"(grid|range\(|\[\().*(?<!- 1\) )//",
        hint="Floor division drops the last, partial block: use `cdiv`.",
    ),
)


@dataclass(frozen=True)
class RootCause:
    """The line at fault in a failed kernel, if one can be told, and what to do about it."""

    line: int | None
    fix: str
    why: str


def failure_feedback(outcome: AttemptOutcome, failure: Failure) -> Feedback:
    source = outcome.source or ""
    cause = root_cause(failure, source, outcome.parent_source)
    facts = [shortened(failure.message, _MAX_MESSAGE_CHARS)]
    if cause.line is not None:
        lead = "At" if cause.line == failure.line else "Most likely at"
        facts.append(f"{lead} line {cause.line}: `{line_of(source, cause.line)}`")
    is_edit = source and is_native(source) == is_native(outcome.parent_source)
    changes = _changes(outcome.parent_source, source) if is_edit and not failure.line else ""
    sections = (
        Section("\n".join(facts), changes),
        Section(explanation=cause.fix),
        Section(explanation=cause.why),
    )
    return Feedback("failed", describe_verdict(outcome.verdict), sections)


def root_cause(failure: Failure, source: str, parent_source: str) -> RootCause:
    """Matches the failure with a known mistake, and finds the likeliest line if it names none."""
    if is_native(source) or failure.code == "not_native":
        return _native_root_cause(failure, source)
    mistake = _recognise(failure, (*KNOWN, *TRAINING_KNOWN, IMPRECISE, WRONG_GRADIENT), GENERAL)
    if failure.kind == "edit" or not source:
        return RootCause(None, mistake.fix, mistake.why)
    changed, _ = _compare(parent_source, source)
    risks = [risk for risk in _RISKS if risk.is_slight or mistake is not IMPRECISE]
    hints = _risky_lines(source, changed, risks) if failure.kind == "mismatch" else {}
    line = failure.line if line_of(source, failure.line) is not None else None
    guesses = [*hints, *changed * (mistake is not IMPRECISE or len(changed) <= _MAX_QUOTED_LINES)]
    line = line or _matching_line(mistake, source, changed) or next(iter(guesses), None)
    fixes = [f"Check line {number}. {hint}" for number, hint in hints.items()]
    if line and mistake.rewrite and (code := mistake.rewrite(_statement(source, line, failure))):
        fixes.append(f"Write `{code}`")
    return RootCause(line, "\n".join([*fixes, mistake.fix]), mistake.why)


def _native_root_cause(failure: Failure, source: str) -> RootCause:
    mistake = _recognise(failure, NATIVE_KNOWN, NATIVE_GENERAL)
    code = line_of(source, failure.line)
    # A kernel's fault is raised in Python, by a line that has no part in it.
    is_relayed = code is None or code.startswith(("raise ", "launcher = ", "error = launcher("))
    line = _matching_line(mistake, source, []) if is_relayed else failure.line
    return RootCause(line, mistake.fix, mistake.why)


def _recognise(
    failure: Failure, known: tuple[Mistake, ...], general: dict[FailureKind, Mistake]
) -> Mistake:
    message = shortened(failure.message, _MAX_MESSAGE_CHARS)
    for mistake in known:
        is_quoted = mistake.message and re.search(mistake.message, message)
        if failure.code in mistake.codes or (failure.kind in mistake.kinds and is_quoted):
            return mistake
    return general[failure.kind]


def _matching_line(mistake: Mistake, source: str, changed: list[int]) -> int | None:
    if mistake.line is None:
        return None
    lines = [line.partition("#")[0][:400] for line in source.split("\n")]
    numbers = [*changed, *range(1, len(lines) + 1)]
    return next((n for n in numbers if re.search(mistake.line, lines[n - 1])), None)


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
    """Quotes the edit, for a failure that names no line."""
    added, removed = _compare(parent, source)
    lines = [f"  line {n}: `{line_of(source, n)}`" for n in added[:_MAX_QUOTED_LINES]]
    if len(added) > _MAX_QUOTED_LINES:
        lines.append(f"  and {len(added) - _MAX_QUOTED_LINES} more lines")
    elif len(removed) <= _MAX_QUOTED_LINES:
        lines += [f"  removed: `{code}`" for code in removed]
    return "\n".join(["What changed from its parent:", *lines]) if lines else ""


def _risky_lines(source: str, changed: list[int], risks: list[_Risk]) -> dict[int, str]:
    """A hint for each kind of risk among the changed lines, the likeliest first."""
    lines = source.split("\n")
    code = {number: lines[number - 1].partition("#")[0].strip()[:400] for number in changed}
    hints: dict[int, str] = {}
    for risk in risks:
        excused = risk.unless and re.search(risk.unless, source)
        if excused or not re.search(risk.context, source):
            continue
        if found := next((n for n in changed if re.search(risk.line, code[n])), None):
            hints.setdefault(found, risk.hint)
    return hints
