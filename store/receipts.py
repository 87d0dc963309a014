"""What this user has chosen and made, kept in their state directory, where no folder can reach."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flopsmith.files import expanded

Fact = tuple[str, str]
"""A setting and its value, or a file and its text."""


class Receipts:
    """The facts about one run or benchmark, a SHA-256 a line.

    The file is only ever appended to, so copies of a run can be resumed side by side.
    """

    def __init__(self, *subject: object) -> None:
        self.fault: str | None = None
        """Why a receipt could not be kept. It still counts in this process."""
        self._path = _state_home() / "flopsmith" / "receipts" / _digest([os.getuid(), *subject])
        self._digests: set[str] = set()
        with suppress(OSError):
            # A relative path could lead into the very folder that is in question.
            if self._path.is_absolute() and self._path.stat().st_uid == os.getuid():
                self._digests = set(self._path.read_text(errors="replace").split())

    def __contains__(self, fact: Fact) -> bool:
        return _digest(fact) in self._digests

    def add(self, facts: Iterable[Fact]) -> None:
        new = set(map(_digest, facts)) - self._digests
        if not new:
            return
        self._digests |= new
        if not self._path.is_absolute():
            self.fault = "There is no home directory"
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                # The line break comes first, as a full disk can leave half a line.
                file.write("".join(f"\n{digest}" for digest in new).encode())
        except OSError as error:
            self.fault = f"{self._path.parent} cannot be written ({error.strerror})"


def _state_home() -> Path:
    named = Path(os.environ.get("XDG_STATE_HOME", ""))
    return named if named.is_absolute() else expanded("~/.local/state")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
