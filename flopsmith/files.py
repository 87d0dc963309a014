"""The user's files: paths as people type them, text as people save it, and safe writes."""

import codecs
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from flopsmith.protocol.errors import UsageError

MAX_SOURCE_BYTES = 256 * 1024
DRAFT_SUFFIX = ".flopsmith-draft"

_COOKIE = re.compile(
    r"\A((?:[ \t]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t]*#[^\r\n]*?coding[:=][ \t]*)([-\w.]+)", re.ASCII
)
"""Python's declaration of an encoding, in a comment on line 1 or 2."""
_ENCODINGS = ("utf-8", "cp1252", "latin-1")
"""The last takes any bytes and gives them back, so the library never has to guess."""


class Decoded(NamedTuple):
    """A file's text as it was saved. Its bytes are `byte_order_mark + text.encode(encoding)`."""

    text: str
    encoding: str
    byte_order_mark: bytes

    @property
    def normalized(self) -> str:
        """With LF line ends, and declared as the UTF-8 that it is stored in from here on."""
        return _COOKIE.sub(r"\1utf-8", re.sub(r"\r\n?", "\n", self.text))


def decode(data: bytes) -> Decoded:
    """The one place where a user's bytes become text."""
    from bs4.dammit import UnicodeDammit  # Ray's nodes get this module, and may lack bs4.

    # The library takes an empty result for a failure, and an `__init__.py` is often empty.
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return Decoded("", "utf-8", data)
    declared = [name for _, name in _COOKIE.findall(data.decode("latin-1"))]
    found = UnicodeDammit(data, user_encodings=[*declared, *_ENCODINGS])
    assert found.unicode_markup is not None
    assert found.original_encoding
    return Decoded(found.unicode_markup, found.original_encoding, data.removesuffix(found.markup))


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    """A file's text, with LF line ends and no byte order mark, however it was saved."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file. Name a text file.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise UsageError(f"{path} is too large: the limit is {limit // 1024} KB.")
    text = decode(data).normalized
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: it holds null bytes.")
    return text


def expanded(path: str | Path) -> Path:
    """Expands `~`. As in a shell, `~name` is a plain file name if there is no such user."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flopsmith"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces the file whole, so that a kill or a full disk leaves the old one."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}{DRAFT_SUFFIX}")
    try:
        path.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
