"""Puts the user's comments back into code that was written again without them."""

import difflib
import io
import tokenize
from dataclasses import dataclass, field

_ALIKE = 0.6
_LAYOUT = (tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass
class _Line:
    """A line of code. Lines that a string or a backslash ties together count as one."""

    first: int
    last: int
    code: str = ""
    above: list[str] = field(default_factory=list)
    beside: str = ""


def with_comments_of(old: str, new: str) -> str:
    """A comment follows its line. It is lost only if nothing like that line is left."""
    (before, closing), (after, _) = _read(old), _read(new)
    rows = [f"{each}\n" for each in new.removesuffix("\n").split("\n")]
    leads, present = [""] * len(rows), set(comments_in(new))
    for mine, theirs in _pairs(before, after):
        # Code that changed and has a new comment was described anew on purpose.
        is_same = mine.code == theirs.code
        above = [each for each in mine.above if each not in present]
        above = above if is_same or set(theirs.above) <= set(mine.above) else []
        if mine.beside and mine.beside not in present:
            if not theirs.beside:
                theirs.beside = mine.beside
                rows[theirs.last] = f"{rows[theirs.last].rstrip()}  {mine.beside}\n"
            elif is_same or theirs.beside not in present:
                above.append(mine.beside)
        row = rows[theirs.first]
        indent = row[: len(row) - len(row.lstrip())]
        leads[theirs.first] += "".join(f"{indent}{each}\n" for each in above)
    rows = [lead + row for lead, row in zip(leads, rows, strict=True)]
    tail = old.split("\n")[before[-1].last + 1 :] if closing else []
    return "".join(rows) + "".join(f"{e}\n" for e in tail if e.strip() not in {"", *present})


def comments_in(source: str) -> list[str]:
    return [each.string.rstrip() for each in _tokens(source) if each.type == tokenize.COMMENT]


def _tokens(source: str) -> list[tokenize.TokenInfo]:
    return list(tokenize.generate_tokens(io.StringIO(source).readline))


def _read(source: str) -> tuple[list[_Line], list[str]]:
    """Its lines of code, and the comments below the last."""
    lines: list[_Line] = []
    above: list[str] = []
    is_open = False
    for token in _tokens(source):
        if token.type in _LAYOUT:
            is_open = False
        elif token.type != tokenize.COMMENT:
            if not is_open:
                lines.append(_Line(token.start[0] - 1, 0, above=above))
                above, is_open = [], True
            lines[-1].code += token.string
            lines[-1].last = token.end[0] - 1
        elif is_open:
            lines[-1].beside = token.string.rstrip()
        else:
            above.append(token.string.rstrip())
    return lines, above


def _pairs(before: list[_Line], after: list[_Line]) -> list[tuple[_Line, _Line]]:
    old_code, new_code = ([each.code for each in lines] for lines in (before, after))
    matcher = difflib.SequenceMatcher(None, old_code, new_code, autojunk=False)
    pairs: list[tuple[_Line, _Line]] = []
    for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
        old, new = before[start:stop], after[new_start:new_stop]
        if kind == "equal" or len(old) == len(new) == 1:
            pairs += zip(old, new, strict=True)
            continue
        for line in (each for each in old if each.above or each.beside):
            moved = (each for each in after if each.code == line.code)
            if found := _most_like(line, new) or next(moved, None):
                pairs.append((line, found))
            elif line is before[0]:
                pairs.append((_Line(0, 0, after[0].code, line.above), after[0]))
    return pairs


def _most_like(line: _Line, others: list[_Line]) -> _Line | None:
    """Lines may also have been joined or split."""
    by_code = {each.code: each for each in reversed(others)}
    if found := difflib.get_close_matches(line.code, by_code, 1, _ALIKE):
        return by_code[found[0]]
    part = line.code.strip("(),")
    return next((e for e in others if part in e.code or line.code.startswith(e.code)), None)
