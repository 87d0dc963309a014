"""A patch from one file's bytes to another's, as `git apply` reads it."""

import base64
import difflib
import hashlib
import os
import re
import zlib

_NO_NEWLINE = b"\n\\ No newline at end of file\n"
_ODD = re.compile(rb'[^ -~]|["\\]')
_BINARY_ROW = 52


def diff(path: str, before: bytes, after: bytes) -> bytes:
    """A patch of text has no `diff --git` line, with which git would skip it in a subfolder."""
    old, new = (_quoted(os.fsencode(f"{side}/{path}")) for side in "ab")
    if b"\0" in before:
        return b"diff --git %s %s\n%s" % (old, new, _binary(before, after))
    # The tab ends a name that has spaces.
    old, new = (name + b"\t" * (b" " in name) for name in (old, new))
    rows = [re.findall(rb".*\n|.+", data) for data in (before, after)]
    lines = difflib.diff_bytes(difflib.unified_diff, rows[0], rows[1], old, new)
    return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)


def _quoted(name: bytes) -> bytes:
    escaped = _ODD.sub(lambda found: b"\\%03o" % ord(found[0]), name)
    return name if escaped == name else b'"%s"' % escaped


def _binary(before: bytes, after: bytes) -> bytes:
    """The hunk of a binary patch, which git needs for UTF-16."""
    blobs = (b"blob %d\0%s" % (len(data), data) for data in (before, after))
    index = "..".join(hashlib.sha1(blob, usedforsecurity=False).hexdigest() for blob in blobs)
    return b"index %s\nGIT binary patch\n%s%s" % (index.encode(), _literal(after), _literal(before))


def _literal(data: bytes) -> bytes:
    packed, text = zlib.compress(data), b"literal %d\n" % len(data)
    for start in range(0, len(packed), _BINARY_ROW):
        row = packed[start : start + _BINARY_ROW]
        length = ord("A") + len(row) - 1 if len(row) <= 26 else ord("a") + len(row) - 27
        text += bytes([length]) + base64.b85encode(row, pad=True) + b"\n"
    return text + b"\n"
