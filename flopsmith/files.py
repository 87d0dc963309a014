"""The user's files: paths as people type them, text as people save it, and safe writes."""

from pathlib import Path

import codecs
import os
import secrets
import re
from pathlib import Path

from flopsmith.protocol.errors import UsageError


MAX_SOURCE_BYTES = 256 * 1024
DRAFT_SUFFIX = ".flopsmith-draft"


def expanded(path: str | Path) -> Path:
    """As in a shell, `~name` is a plain file name if there is no such user."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)



_COOKIE = re.compile(rb"\A((?:[ \t]*(?:#.*)?\r?\n)??[ \t]*#.*?coding[:=][ \t]*)([-\w.]+)")


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    """With LF line ends and no byte order mark, however it was saved."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file. Name a text file.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise UsageError(f"{path} is too large: the limit is {limit // 1024} KB.")
    text = decoded(data)
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: it holds null bytes.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    data = data.removeprefix(codecs.BOM_UTF8)
    declared = _COOKIE.match(data)
    # From here on the text is UTF-8, and must not say otherwise.
    data = _COOKIE.sub(rb"\1utf-8", data)
    for encoding in (declared[2].decode() if declared else "utf-8", "utf-8"):
        try:
            return data.decode(encoding)
        except (UnicodeError, LookupError):
            continue
    return data.decode("cp1252", errors="replace")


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
