"""Applies a model's reply to a kernel: all of it, or none."""

from collections.abc import Sequence

from flopsmith.agents.editing.blocks import Block, answer_lines, find_blocks
from flopsmith.agents.editing.matching import apply_block
from flopsmith.agents.editing.refusal import EditRefused, NoChange
from flopsmith.agents.editing.whole_file import find_whole_file
from flopsmith.pysource.parsing import parse

__all__ = ["EditRefused", "apply_blocks", "apply_reply"]

MAX_SOURCE_CHARS = 256 * 1024


def apply_reply(source: str, reply: str) -> str:
    """The source after the reply's SEARCH/REPLACE blocks, or the whole file that it holds.

    Raises `EditRefused`, whose message tells the reply's writer how to mend it.
    """
    lines = answer_lines(reply)
    if blocks := find_blocks(lines):
        return apply_blocks(source, blocks)
    return _finished(source, _lines(find_whole_file(source, lines)))


def apply_blocks(source: str, blocks: Sequence[Block]) -> str:
    """Each block sees what the blocks before it wrote."""
    lines = _lines(source)
    for number, block in enumerate(blocks, 1):
        _check_size(lines)
        try:
            lines = apply_block(lines, block)
        except EditRefused as refusal:
            again = "; send all the blocks again" if len(blocks) > 1 else ""
            raise EditRefused(f"Block {number} {refusal} Nothing was applied{again}.") from None
    edited = _finished(source, lines)
    doubtful = [number for number, block in enumerate(blocks, 1) if len(block.readings()) > 1]
    if doubtful and parse(edited) is None:
        raise EditRefused(
            f"Block {doubtful[0]} has more than one `=======` line, and the result is not Python. "
            "Give each block one divider. Nothing was applied."
        )
    return edited


def _lines(source: str) -> list[str]:
    return source.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _finished(source: str, lines: list[str]) -> str:
    """Joins the lines in the style of `source`."""
    _check_size(lines)
    if _content(lines) == _content(_lines(source)):
        raise NoChange("The edit leaves the code unchanged. Send one that changes the kernel.")
    newline = "\r\n" if source.count("\r\n") * 2 > source.count("\n") else "\n"
    edited = newline.join(lines) + (newline if source.endswith("\n") else "")
    # A lone surrogate can arrive in JSON, and could then not be written to a file.
    return edited.encode(errors="replace").decode()


def _content(lines: list[str]) -> list[str]:
    return [line.rstrip() for line in lines if line.strip()]


def _check_size(lines: list[str]) -> None:
    if sum(map(len, lines)) + len(lines) > MAX_SOURCE_CHARS:
        raise EditRefused(
            f"The file would be over the limit of {MAX_SOURCE_CHARS:,} characters. "
            "Nothing was applied; write a shorter kernel."
        )
