"""Finds the edit in a model's reply: SEARCH/REPLACE blocks, or a whole new file.

Refusals are read by the model that wrote the edit, so each says how to mend it.
"""

import ast
import re
import textwrap
from dataclasses import dataclass
from functools import lru_cache

from flopsmith.pysource.parsing import is_kernel, parse, unbound

_FORMAT = """\
Write each change in this format, as a SEARCH/REPLACE block with every marker on its own line:
<<<<<<< SEARCH
lines copied from the current file
=======
the lines that take their place
>>>>>>> REPLACE
Or send the whole file, imports included, in one ```python fence."""

_MAX_REPLY_CHARS = 1_000_000
_MAX_BLOCKS = 100
_MAX_DIVIDERS = 16
_MAX_FENCES = 20

_OPENING = re.compile(r"<{4,12} ?SEARCH>?", re.IGNORECASE)
_DIVIDER = re.compile(r"={4,12}")
_CLOSING = re.compile(r">{4,12} ?REPLACE(```)?", re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
# A tag that touches a quote is being talked about, not used.
_THOUGHT_END = re.compile(r"""</think(?:ing)?>(?![`"'])""")
_THOUGHT_START = re.compile(r"<think(?:ing)?>")
_COMMENT = re.compile(r"^# |  # ")
_ENTRY_POINTS = {"run", "ModelNew"}
_DEFINITION = re.compile(r"^(?:(?:def|class) +(\w+)|(\w+) *=)", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import|from) ", re.MULTILINE)
_ELISION = re.compile(r"^[ \t]*(?:# ?)?\.\.\.(?: .*)?$", re.MULTILINE)


class EditRefused(Exception):
    """An edit of which nothing was applied."""


class NoChange(EditRefused):
    """The reply holds no edit, or one that leaves the code as it is."""


@dataclass(frozen=True)
class EditBlock:
    """The lines between an opening and a closing marker."""

    lines: tuple[str, ...]

    def readings(self) -> list[tuple[list[str], list[str]]]:
        """Each way to split it, the longest SEARCH first: code may hold a row of `=` too."""
        rows = [i for i, line in enumerate(self.lines) if _DIVIDER.fullmatch(line.strip())]
        return [
            (_unfenced(self.lines[:row]), _unfenced(self.lines[row + 1 :]))
            for row in reversed(rows[:_MAX_DIVIDERS])
        ]

    def repeats(self, other: "EditBlock") -> bool:
        return " ".join(self.lines).split() == " ".join(other.lines).split()


def answer_lines(reply: str) -> list[str]:
    """The reply's lines without the model's reasoning, which may hold drafts."""
    if len(reply) > _MAX_REPLY_CHARS:
        raise EditRefused(
            f"The reply is over the limit of {_MAX_REPLY_CHARS:,} characters. Send a smaller edit."
        )
    lines = [line.rstrip() for line in re.split(r"\r\n|\r|\n", reply)]
    for row in reversed(range(len(lines))):
        *thought, rest = _THOUGHT_END.split(lines[row])
        if thought and not _COMMENT.search(thought[0]):
            lines = [rest, *lines[row + 1 :]]
            break
    if any(_THOUGHT_START.match(line.lstrip()) for line in lines):
        raise EditRefused(
            "The reply is incomplete: it ends inside its reasoning, and drafts there are never "
            "applied. Reason more briefly, close the tag, then write the edit."
        )
    return lines


def find_blocks(lines: list[str]) -> list[EditBlock]:
    blocks: list[EditBlock] = []
    body: list[str] | None = None
    for line in lines:
        marker = line.strip()
        number = len(blocks) + 1
        if _OPENING.fullmatch(marker):
            if body is not None:
                raise _incomplete(number, ">>>>>>> REPLACE")
            body = []
        elif _CLOSING.fullmatch(marker):
            if body is None:
                raise _incomplete(number, "<<<<<<< SEARCH")
            blocks.append(EditBlock(tuple(body)))
            body = None
            if not blocks[-1].readings():
                raise _incomplete(number, "=======")
            if number > _MAX_BLOCKS:
                raise EditRefused(f"The limit is {_MAX_BLOCKS} blocks. Send the whole file.")
        elif body is not None:
            body.append(line)
    if body is not None:
        raise _incomplete(len(blocks) + 1, ">>>>>>> REPLACE")
    if blocks and next(line for line in reversed(lines) if line).lstrip().startswith("<<<"):
        raise _incomplete(len(blocks) + 1, ">>>>>>> REPLACE")
    return blocks


def _unfenced(half: tuple[str, ...]) -> list[str]:
    fenced = len(half) > 1 and _FENCE.fullmatch(half[0].strip()) and half[-1].strip() == "```"
    return list(half[1:-1] if fenced else half)


def _incomplete(number: int, marker: str) -> EditRefused:
    return EditRefused(
        f"Block {number} is incomplete: it has no `{marker}` line. Nothing was applied; "
        f"send all the blocks again.\n{_FORMAT}"
    )


def find_whole_file(source: str, lines: list[str]) -> str:
    """The last fence that could stand in for `source`. A bare file counts as one."""
    fences = _fences(lines)[-_MAX_FENCES:]
    bare = "\n".join(lines).strip("\n")
    if not fences and _IMPORT.search(bare) and parse(bare):
        fences = [bare]
    if not fences:
        raise NoChange(f"The reply holds no edit. {_FORMAT}")
    for code in reversed(fences):
        if _lack(source, code) is None:
            return code
    lack = _lack(source, max(fences, key=len))
    raise NoChange(f"The code in the reply is a fragment, not the whole file: {lack}. {_FORMAT}")


def _fences(lines: list[str]) -> list[str]:
    fences: list[str] = []
    opening: str | None = None
    body: list[str] = []
    for line in lines:
        mark = line.strip()
        if opening is None:
            if found := re.fullmatch(r"(`{3,}|~{3,})[^`~]*", mark):
                opening, body = found[1], []
        elif mark.startswith(opening) and not mark.strip(opening[0]):
            fences.append(textwrap.dedent("\n".join(body)).strip("\n"))
            opening = None
        else:
            body.append(line)
    if opening is not None:
        raise EditRefused(
            f"The reply is incomplete: its last code fence is never closed. Nothing was applied. "
            f"{_FORMAT}"
        )
    return fences


def _lack(source: str, code: str) -> str | None:
    """What keeps `code` from standing in for all of `source`."""
    before, after = _defined(source), _defined(code)
    if before & _ENTRY_POINTS:
        if not after & _ENTRY_POINTS:
            return f"it does not define `{max(before & _ENTRY_POINTS)}`"
    elif lost := _public(source) - after:
        return f"it does not define `{min(lost)}`"
    if not _IMPORT.search(code):
        return "it has no imports"
    if len(_ELISION.findall(code)) > len(_ELISION.findall(source)):
        return "it leaves code out with `...`"
    if (tree := parse(code)) and (dropped := before & unbound(tree)):
        return f"it uses `{min(dropped)}` without defining it"
    return None


def _defined(code: str) -> set[str]:
    # Not from the syntax tree: a whole file with a syntax error deserves the judge's message.
    return {function or constant for function, constant in _DEFINITION.findall(code)}


@lru_cache(maxsize=1)  # Asked of the same source for each fence.
def _public(code: str) -> set[str]:
    """The names that other modules may call. Kernels, constants and helpers are not."""
    tree = parse(code)
    if tree is None:
        return _defined(code)
    definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    used = {node.id for d in definitions for node in ast.walk(d) if isinstance(node, ast.Name)}
    names = (d.name for d in definitions if isinstance(d, ast.ClassDef) or not is_kernel(d))
    return {name for name in names if not name.startswith(("_", "test"))} - used
