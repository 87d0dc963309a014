"""A task as text, in the form of a task folder, whichever format it came in."""

import base64
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, field_validator

from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import Format, ImportJob
from flopsmith.pysource.protected import split_tests


class Origin(BaseModel):
    format: Format
    path: str
    """From the top of its git repository; else from the working folder; else its name alone."""
    encoded: str
    """Its bytes, in base64: a patch has to match their encoding and line ends."""
    tests: str = ""
    """The end of a TritonBench file, from the line of `#` on. It is no part of a kernel."""

    @classmethod
    def of(cls, format: Format, file: Path, tests: str = "") -> Self:
        file = file.resolve()
        tops = [each for each in file.parents if (each / ".git").exists()]
        top = next(each for each in (*tops, Path.cwd(), file.parent) if file.is_relative_to(each))
        encoded = base64.b64encode(file.read_bytes()).decode()
        return cls(format=format, path=str(file.relative_to(top)), encoded=encoded, tests=tests)

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.encoded)


ORIGINAL = "original.py"

Shape = dict[str, int | float | str]


class TaskSources(BaseModel):
    name: str
    files: dict[str, str]
    """`task.py`, and the files that it needs."""
    start: str
    origin: Origin | None = None
    """None for a built-in task."""
    notes: list[Note] = []
    """What could not be taken over from the user's example."""
    pending: ImportJob | None = Field(default=None, exclude=True)

    @field_validator("notes", mode="before")
    @classmethod
    def _give_codes(cls, notes: object) -> object:
        """A folder of format 1 may have them as plain text."""
        if not isinstance(notes, list):
            return notes
        return [Note("example", note) if isinstance(note, str) else note for note in notes]

    def as_kernel(self, text: str) -> str:
        """A copy of the user's file may still have its tests, if they are as they were."""
        kernel, tests = split_tests(text)
        own = self.origin.tests if self.origin else ""
        return kernel if tests and tests.split() == own.split() else text
