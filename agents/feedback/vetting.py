"""Lets a model's words into feedback, and keeps its numbers and ratings out."""

import re
from dataclasses import replace

from flopsmith.agents.editing.blocks import answer_lines
from flopsmith.agents.editing.refusal import EditRefused
from flopsmith.agents.feedback.layout import HEADINGS, Feedback, Section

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


def with_answer(draft: Feedback, answer: str) -> Feedback | None:
    """The draft with the model's explanations, or None if the answer is unusable."""
    bodies = _bodies(answer, HEADINGS[draft.route])
    if bodies is None:
        return None
    sections = tuple(
        Section(section.facts, _vetted(body, draft))
        for section, body in zip(draft.sections, bodies, strict=True)
    )
    return replace(draft, sections=sections)


def _bodies(answer: str, headings: tuple[str, ...]) -> list[str] | None:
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


def _vetted(body: str, draft: Feedback) -> str:
    known = {_key(found[0]) for found in _FIGURE.finditer(draft.as_text())}

    def figure(found: re.Match[str]) -> str:
        return found[0] if _key(found[0]) in known else _REMOVED + " " * found[0].endswith(" ")

    def rating(found: re.Match[str]) -> str:
        return found[0] if found[1].title() == draft.rating else _REMOVED

    return _RATING.sub(rating, _FIGURE.sub(figure, body))


def _key(figure: str) -> str:
    """The same for 1.50x and 1.5x."""
    plain = figure.lower().replace(" ", "").replace("\u00d7", "x").replace("\u00b5", "u")
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):g}", plain)
