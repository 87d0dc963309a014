"""What every format reads a task into, and what a format has to declare."""

import ast
import base64
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, field_validator

from flopsmith.files import read_text
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Note
from flopsmith.protocol.objective import MAX_MEMORY, Basis, Goal, Mode
from flopsmith.protocol.recording import MODE_NAME, ImportJob, stored_workloads
from flopsmith.protocol.referee import ShapeValues, shape_text
from flopsmith.pysource.parsing import parse_python
from flopsmith.pysource.protected import split_tests

ORIGINAL = "original.py"
_MODE = re.compile(rf"^{MODE_NAME}\b[^=\n]*=\s*[\"'](\w+)", re.MULTILINE)

Shape = dict[str, int | float | str]


class Origin(BaseModel):
    """The user's file that a task came from, and that an export patches."""

    format: str
    path: str
    """From the top of its git repository; else from the working folder; else its name alone."""
    encoded: str
    """Its bytes, in base64: a patch has to match their encoding and line ends."""
    tests: str = ""
    """The end of a TritonBench file, from the line of `#` on. It is no part of a kernel."""

    @classmethod
    def of(cls, format: str, file: Path, tests: str = "") -> Self:
        file = file.resolve()
        repositories = [folder for folder in file.parents if (folder / ".git").exists()]
        top = next(filter(file.is_relative_to, (*repositories, Path.cwd(), file.parent)))
        encoded = base64.b64encode(file.read_bytes()).decode()
        return cls(format=format, path=str(file.relative_to(top)), encoded=encoded, tests=tests)

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.encoded)


class ToBeat(BaseModel):
    """What a region of a model takes under the best PyTorch setting."""

    setting: str
    basis: Basis
    time_us: float
    """Of one call."""
    calls: int
    step_us: float
    dropped: str | None = None
    """Why the region's last winner was not kept."""


class TaskSources(BaseModel):
    """A task as the text of a task folder, whichever format it came in."""

    name: str
    files: dict[str, str]
    """`task.py`, and the files that it needs."""
    start: str
    origin: Origin | None = None
    """None for a built-in task."""
    notes: list[Note] = []
    """What could not be taken over from the user's file or example."""
    objective: Goal = "auto"
    max_memory: float = MAX_MEMORY
    """In training mode, the most peak memory that a winner may need, over the start's."""
    to_beat: ToBeat | None = Field(default=None, exclude_if=lambda to_beat: to_beat is None)
    """For a region of a model."""
    pending: ImportJob | None = Field(default=None, exclude=True)
    """Set until a referee has written `task.py`."""

    @field_validator("notes", mode="before")
    @classmethod
    def _give_codes(cls, notes: object) -> object:
        """A run folder of format 1 may have them as plain text."""
        if not isinstance(notes, list):
            return notes
        return [Note("example", note) if isinstance(note, str) else note for note in notes]

    @property
    def mode(self) -> Mode:
        """As task.py sets it. An example's is known only once the task is no longer `pending`."""
        return mode_in(self.files.get("task.py", ""))

    def as_kernel(self, text: str) -> str:
        """A copy of the user's file without its tests, if they are as they were."""
        kernel, tests = split_tests(text)
        own = self.origin.tests if self.origin else ""
        return kernel if tests and tests.split() == own.split() else text


@dataclass(frozen=True)
class TaskLocation:
    """What `--task` and `--example` name."""

    path: Path
    function: str | None
    example: Path | None

    @cached_property
    def text(self) -> str:
        """Of the file at `path`, which has to be Python."""
        parsed(self.path, text := read_text(self.path))
        return text


Submit = Callable[[TaskSources, str, str], tuple[str, str]]
"""From a task, its winner and a sentence about that, to the name and text of a submission."""


@dataclass(frozen=True)
class Format:
    """One way to give a task, and all that the rest of flopsmith may know about it."""

    name: str
    detect: Callable[[TaskLocation], bool]
    read: Callable[[TaskLocation], TaskSources]
    has_callers: bool = False
    """Other code imports the file, so all its names and every default must keep their meaning."""
    answer_is_added: bool = False
    """The file states a problem. A winner goes in beside it, and may rename its parameters."""
    submission: Submit | None = None
    """For a leaderboard's problem, whose export is this and no patch."""


def mode_in(task_source: str) -> Mode:
    return "training" if _MODE.findall(task_source)[-1:] == ["training"] else "forward"


def parsed(path: Path, text: str) -> ast.Module:
    try:
        return parse_python(text)
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}, is not Python: {error.msg}.") from error
    except (RecursionError, MemoryError) as error:
        raise UsageError(f"{path} is nested too deeply to be read.") from error


def recorded_calls(task: TaskSources) -> dict[str, int]:
    """How often the task's example made a call at each shape, the most frequent first."""
    counts = Counter[str]()
    for name, workloads in stored_workloads(task.files).items():
        kind: ShapeValues = {} if name == "make_inputs" else {"call": name}
        for workload in workloads:
            sizes = {axis.name: workload.shape[axis.name] for axis in workload.spec.axes}
            dtypes = ", ".join(dict.fromkeys(tensor.dtype for tensor in workload.spec.inputs))
            shape = shape_text(kind | sizes)
            call = f"{workload.spec.function} ({dtypes}){shape and ' at '}{shape}"
            counts[call] += len(workload.sites)
    return dict(counts.most_common())
