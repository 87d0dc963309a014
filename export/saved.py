"""A file as the user saved it: its encoding, byte order mark and line ends outlive an edit."""

import difflib
import re
from collections import Counter

from flopsmith.files import decode

_LINE = re.compile(r"([^\r\n]*)(\r\n|\n|\r|\Z)")


class Saved:
    def __init__(self, data: bytes) -> None:
        self._file = decode(data)
        self._lines: list[tuple[str, str]] = list(filter(any, _LINE.findall(self._file.text)))

    @property
    def text(self) -> str:
        """As a run reads it, with an end to its last line."""
        text = self._file.normalized
        return text.removesuffix("\n") + "\n" if text else ""

    def edited(self, text: str) -> bytes:
        """Lines that stay keep their bytes. New ones end as the line above them does."""
        before, after = (file.removesuffix("\n").split("\n") for file in (self.text, text))
        ends = Counter(end for _, end in self._lines if end)
        usual = ends.most_common(1)[0][0] if ends else "\n"
        lines: list[tuple[str, str]] = []
        matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
        for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
            if kind == "equal":
                lines += [(line, end or usual) for line, end in self._lines[start:stop]]
            else:
                end = self._lines[max(start - (kind == "insert"), 0)][1] or usual
                lines += [(line, end) for line in after[new_start:new_stop]]
        if not self._lines[-1][1]:
            lines[-1] = lines[-1][0], ""
        # An escape means the same in a string, and does no harm in a comment.
        data = "".join(map("".join, lines)).encode(self._file.encoding, "backslashreplace")
        return self._file.byte_order_mark + data
