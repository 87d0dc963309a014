"""Finds the SEARCH/REPLACE blocks in a reply."""

import re
from dataclasses import dataclass

from flopsmith.agents.editing.refusal import FORMAT, EditRefused

MAX_REPLY_CHARS = 1_000_000
MAX_BLOCKS = 100
_MAX_DIVIDERS = 16

_OPENING = re.compile(r"<{4,12} ?SEARCH>?", re.IGNORECASE)
_DIVIDER = re.compile(r"={4,12}")
_CLOSING = re.compile(r">{4,12} ?REPLACE(```)?", re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
# A tag that touches a quote is being talked about, not used.
_THOUGHT_END = re.compile(r"""</think(?:ing)?>(?![`"'])""")
_THOUGHT_START = re.compile(r"<think(?:ing)?>")
_COMMENT = re.compile(r"^# |  # ")


@dataclass(frozen=True)
class Block:
    """The lines between an opening and a closing marker."""

    lines: tuple[str, ...]

    def readings(self) -> list[tuple[list[str], list[str]]]:
        """Each way to split it, the longest SEARCH first: code may hold a row of `=` too."""
        rows = [i for i, line in enumerate(self.lines) if _DIVIDER.fullmatch(line.strip())]
        return [
            (_unfenced(self.lines[:row]), _unfenced(self.lines[row + 1 :]))
            for row in reversed(rows[:_MAX_DIVIDERS])
        ]

    def repeats(self, other: "Block") -> bool:
        return self._words() == other._words()

    def _words(self) -> list[str]:
        return "\n".join(self.lines).split()


def answer_lines(reply: str) -> list[str]:
    """The reply's lines without the model's reasoning, which may hold drafts."""
    if len(reply) > MAX_REPLY_CHARS:
        raise EditRefused(
            f"The reply is over the limit of {MAX_REPLY_CHARS:,} characters. Send a smaller edit."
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


def find_blocks(lines: list[str]) -> list[Block]:
    blocks: list[Block] = []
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
            blocks.append(Block(tuple(body)))
            body = None
            if not blocks[-1].readings():
                raise _incomplete(number, "=======")
            if number > MAX_BLOCKS:
                raise EditRefused(f"The limit is {MAX_BLOCKS} blocks. Send the whole file instead.")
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
        f"send all the blocks again.\n{FORMAT}"
    )
