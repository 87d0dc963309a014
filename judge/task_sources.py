"""A task as text, in the form of a task folder, whichever format it came in."""

from pydantic import BaseModel, Field

from flopsmith.judge.fences import split_tests
from flopsmith.judge.origin import Format, Origin

ORIGINAL = "original.py"

Shape = dict[str, int | float | str]


class Pending(BaseModel):
    """What a sandbox needs in order to write the task's task.py."""

    format: Format
    name: str
    """Of the user's file."""
    shapes: list[Shape] = []
    """To time, in place of the task's own."""
    module: str | None = None
    function: str | None = None
    """None for all that the example calls."""
    tests: str = ""
    tests_line: int = 1
    example: str | None = None
    example_name: str | None = None
    example_files: dict[str, str] = {}
    """In base64, by their place in a runner's folder."""


class TaskSources(BaseModel):
    name: str
    files: dict[str, str]
    """`task.py`, and the files that it needs."""
    start: str
    origin: Origin | None = None
    """None for a built-in task."""
    notes: list[str] = []
    """What could not be taken over from the user's example."""
    pending: Pending | None = Field(default=None, exclude=True)

    def as_kernel(self, text: str) -> str:
        """A copy of the user's file may still have its tests, if they are as they were."""
        kernel, tests = split_tests(text)
        own = self.origin.tests if self.origin else ""
        return kernel if tests and tests.split() == own.split() else text
