"""What this user has chosen and made, kept in their state directory, where no folder can reach."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from flopsmith.files import expanded
from flopsmith.formats.task import TaskSources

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


_TASK: Fact = ("task", "own")


class Ownership:
    """Whether the code in a run folder is this user's own. Only that may run with no isolation.

    A folder that was sent away and came back with other kernels or replies is not own.
    """

    def __init__(self, run: Path, owner: str, task: TaskSources, subfolders: Sequence[str]) -> None:
        """`subfolders` are those that kernels are read from."""
        self._run, self._subfolders = run, subfolders
        self.receipts = Receipts("run", owner, task.start, task.files)
        self.is_own = _TASK in self.receipts and all(fact in self.receipts for fact in self._code())
        self._is_adopted = False

    def adopt(self) -> None:
        """Makes all its code own: the user has just made the folder, or has accepted it."""
        self.receipts.add([_TASK, *self._code()])
        self.is_own = self._is_adopted = True

    def note(self, name: str, text: str) -> None:
        """Notes a file that is about to be written, unless it derives from another's code."""
        if self.is_own:
            self.receipts.add([(name, text)])

    def has_written(self, name: str, text: str) -> bool:
        return self.is_own and (name, text) in self.receipts

    def admits(self, name: str, text: str) -> bool:
        """Whether a run may use a file that it could do without, such as a checkpoint."""
        if self._is_adopted:
            self.note(name, text)
        return not self.is_own or self.has_written(name, text)

    def _code(self) -> Iterator[Fact]:
        for subfolder in self._subfolders:
            for path in (self._run / subfolder).glob("[!.]*"):
                with suppress(OSError, ValueError):  # What cannot be read cannot be run.
                    if path.suffix in (".py", ".json"):
                        text = path.read_bytes().decode()
                        if path.suffix == ".json":
                            from_json(text)
                        yield f"{subfolder}/{path.name}", text
