"""A folder may come from anyone. Neither its names nor its links may lead out of it."""

import stat
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from flopsmith.protocol.errors import UsageError


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def is_one_name(name: str) -> bool:
    return stays_inside(name) and "/" not in name


def require_plain(paths: Iterable[Path]) -> None:
    """Each is a file, a folder or absent. A pipe would hold the run up for ever."""
    for path in paths:
        try:
            mode = path.lstat().st_mode
        except OSError:
            continue
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            kind = f"a link to {str(path.readlink())!r}" if stat.S_ISLNK(mode) else "a special file"
            raise UsageError(
                f"{str(path)!r} is {kind}, and flopsmith reads and writes only inside its folder. "
                "Delete it, or put a plain file or folder in its place."
            )
