"""Whether the code in a run folder is this user's own. Only that may run with no isolation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from flopsmith.formats.registry import TaskSources
from flopsmith.store.receipts import Fact, Receipts

_TASK: Fact = ("task", "own")


class Provenance:
    """A folder that was sent away and came back with other kernels or replies is not own."""

    def __init__(self, run: Path, owner: str, task: TaskSources, subfolders: Sequence[str]) -> None:
        """`subfolders` are those that kernels are read from."""
        self._run, self._subfolders = run, subfolders
        self.receipts = Receipts("run", owner, task.start, task.files)
        self.is_own = _TASK in self.receipts and all(fact in self.receipts for fact in self._code())
        self._is_adopted = False

    def adopt(self) -> None:
        """The user has just made the folder, or has accepted all that it holds."""
        self.receipts.add([_TASK, *self._code()])
        self.is_own = self._is_adopted = True

    def note(self, name: str, text: str) -> None:
        """Comes before the write. What a run derives from another's code is not own either."""
        if self.is_own:
            self.receipts.add([(name, text)])

    def has_written(self, name: str, text: str) -> bool:
        return self.is_own and (name, text) in self.receipts

    def admits(self, name: str, text: str) -> bool:
        """For a file that a run can do without, so that it need not make the folder another's."""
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
