"""`~` in the paths that users give."""

from pathlib import Path


def expanded(path: str | Path) -> Path:
    """As in a shell, `~name` is a plain file name if there is no such user."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)
