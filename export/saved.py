"""A file as the user saved it: its encoding, byte order mark and line ends outlive an edit."""

import codecs
import difflib
import re
from collections import Counter

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_COOKIE = re.compile(r"\A((?:[ \t]*(?:#.*)?\r?\n)??[ \t]*#.*?coding[:=][ \t]*)([-\w.]+)")
_LINE = re.compile(r"([^\r\n]*)(\r\n|\n|\r|\Z)")


class Saved:
    def __init__(self, data: bytes) -> None:
        self._mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        data = data.removeprefix(self._mark)
        self._encoding = _MARKS.get(self._mark) or _encoding_of(data)
        self._errors = "surrogatepass" if "16" in self._encoding else "surrogateescape"
        found = _LINE.findall(data.decode(self._encoding, self._errors))
        self._lines: list[tuple[str, str]] = [each for each in found if any(each)]

    @property
    def text(self) -> str:
        """As a run reads it."""
        text = "".join(f"{line}\n" for line, _ in self._lines)
        return _COOKIE.sub(r"\1utf-8", re.sub("[\ud800-\udfff]", "\ufffd", text))

    def edited(self, text: str) -> bytes:
        """Lines that stay keep their bytes. New ones end as the line above them does."""
        before, after = (each.removesuffix("\n").split("\n") for each in (self.text, text))
        ends = Counter(end for _, end in self._lines if end)
        usual = ends.most_common(1)[0][0] if ends else "\n"
        lines: list[tuple[str, str]] = []
        matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
        for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
            if kind == "equal":
                lines += [(line, end or usual) for line, end in self._lines[start:stop]]
            else:
                end = self._lines[max(start - (kind == "insert"), 0)][1] or usual
                lines += [(self._encodable(line), end) for line in after[new_start:new_stop]]
        if not self._lines[-1][1]:
            lines[-1] = lines[-1][0], ""
        return self._mark + "".join(map("".join, lines)).encode(self._encoding, self._errors)

    def _encodable(self, line: str) -> str:
        """An escape means the same in a string, and does no harm in a comment."""
        return line.encode(self._encoding, "backslashreplace").decode(self._encoding)


def _encoding_of(data: bytes) -> str:
    declared = _COOKIE.match(data.decode("latin-1"))
    for encoding in (declared[2] if declared else "utf-8", "utf-8"):
        try:
            data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
        return encoding
    return "cp1252"
