"""What the recorder reports on an example, and what a task folder keeps of that."""

import ast
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from flopsmith.protocol.calls import Site, Workload
from flopsmith.protocol.codec import decode
from flopsmith.protocol.objective import Mode

VALUES_FILE, DATA_FILE, CALLS_FILE = "values.json", "example_data.json", "calls.json"
EXAMPLE_CLASSES = "classes_of_the_example"
"""The module that has them, for a task whose calls take their objects."""
MODE_NAME = "TIMED_MODE"
"""The setting in task.py that says whether the backward pass is timed too."""

NEW_TRAIT, NEW_SIGNATURE, NEW_LAYOUT, NEW_VALUES = range(4)
"""A call's rank, by what it has that no earlier call had."""
NOTHING_NEW = "only the values differ from an earlier call's, with no new sentinel, mask or range"


@dataclass(frozen=True)
class Problem:
    """A leaderboard's problem. Its task.py is `head`, the shapes and settings, and `body`."""

    head: str
    body: str
    tests: list[dict[str, bool | int | float | str]]
    benchmarks: list[dict[str, bool | int | float | str]]
    free: list[str] = field(default_factory=list)
    """The sizes that may have any value. Of the others, a kernel may rely on a common divisor."""
    has_buffers: bool = False
    """Some inputs may be there only to be written. `body` reads their names from `BUFFERS`."""
    checks_properties: bool = False
    """Its own check tests what a result must satisfy, and does not compare it with another."""


@dataclass(frozen=True)
class ImportJob:
    """What a referee needs in order to write a task's task.py."""

    importer: str
    """A key of the table in `worker/capture/registry.py`."""
    name: str
    """Of the user's file."""
    shapes: list[dict[str, bool | int | float | str]] = field(default_factory=list)
    """To time, in place of the task's own."""
    mode: Mode | None = None
    """None leaves it to the task, or to whether the example runs a backward pass."""
    module: str | None = None
    function: str | None = None
    """None for all that the example calls."""
    has_callers: bool = False
    """Other code calls it, perhaps with other defaults, indices or gradients."""
    tests: str = ""
    tests_line: int = 1
    example: str | None = None
    example_name: str | None = None
    example_files: dict[str, str] = field(default_factory=dict)
    """In base64, by their place in a runner's folder."""
    problem: Problem | None = None


@dataclass(frozen=True)
class TensorData:
    """A tensor's values. Those of a large float tensor are a sketch: `specials` and `quantiles`."""

    dtype: str
    shape: tuple[int, ...]
    """With 1 for an axis that is broadcast."""
    packed: str
    """Base64 of zlib: the elements, or for a sketch one byte each, 1 + its place in `specials`."""
    is_pattern: bool
    """It holds indices, lengths or a mask, and no ordinary floats."""
    marks: tuple[int, ...]
    """The flat positions that a smaller copy must keep, such as that of a sentinel."""
    specials: tuple[str, ...]
    quantiles: tuple[float, ...]
    """Of a sketch's other elements, which are drawn."""


@dataclass(frozen=True)
class Behaviour:
    """What a call was seen to do."""

    launches: bool
    has_effect: bool
    is_empty: bool
    """By its grids or its first tensor: a later one may be empty only to stand for None."""
    same_tensor: dict[str, str]
    """The arguments that are an earlier one over again, where the call writes to that."""
    caveats: list[str]
    """What a check cannot repeat."""


@dataclass(frozen=True)
class RecordedCall(Workload):
    """A call of the example that was kept, with what is needed to choose among such calls."""

    description: str
    """With its arguments' dtypes and sizes, for messages."""
    behaviour: Behaviour
    rank: int
    seconds: float
    elements: int
    learnable: list[str]
    without_zero: list[str]
    """The index tensors in which it leaves the first place out."""
    data: list[tuple[str, str]]
    """For each tensor, its name and its key in `ExampleReport.tensors`."""
    has_graph: bool = False
    """Whether autograd recorded it."""
    ran_backward: bool = False

    @property
    def function(self) -> str:
        return self.spec.function


@dataclass(frozen=True)
class SkippedCall:
    """Calls that are only counted, and why."""

    function: str
    description: str
    reason: str
    sites: list[Site]


@dataclass(frozen=True)
class ExampleError:
    """Why the user's code or its example stopped."""

    message: str
    needs_gpu: bool


@dataclass(frozen=True)
class ExampleReport:
    """A runner's reply to `Record`."""

    calls: list[RecordedCall]
    skipped: list[SkippedCall]
    tensors: dict[str, TensorData | None]
    """None for one that is too large to keep."""
    values: dict[str, list[int | float]]
    """For `Recorded` fills."""
    error: ExampleError | None
    """The first, which may have come after some calls."""
    undescribed: str | None
    """Why the first call that could not be described could not."""
    ran_out_of_time: bool
    cut_short: bool
    """Whether a launch was ended because the interpreter took too long over it."""

    def sites_like(self, call: RecordedCall) -> list[Site]:
        """Its own, and for the first of its description those that differ only in values."""
        first = next(kept for kept in self.calls if kept.description == call.description)
        key = call.description, NOTHING_NEW
        repeats = (s.sites for s in self.skipped if (s.description, s.reason) == key)
        return call.sites + next(repeats, []) * (call.sites == first.sites)

    @property
    def count(self) -> int:
        """How many calls the example made."""
        return sum(len(c.sites) for c in self.calls) + sum(len(s.sites) for s in self.skipped)


@dataclass(frozen=True)
class StoredData:
    """`DATA_FILE`. Calls often share a tensor, so by `example_call` it has places in `tensors`."""

    calls: dict[str, list[int]]
    tensors: list[TensorData | None]


@dataclass(frozen=True)
class StoredCalls:
    """`CALLS_FILE`. By its name, the calls that each function in task.py was written from."""

    workloads: dict[str, list[Workload]]
    stamp: str


def stamp_of(task_source: str) -> str:
    """A hash that changes with the functions of a task.py, and not with its shapes or settings."""
    functions = (node for node in ast.parse(task_source).body if isinstance(node, ast.FunctionDef))
    sources = [ast.get_source_segment(task_source, function) for function in functions]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()


def stored_workloads(files: Mapping[str, str]) -> dict[str, list[Workload]]:
    """A task's calls. Empty unless `CALLS_FILE` is there and still describes its task.py."""
    try:
        stored = decode(StoredCalls, json.loads(files[CALLS_FILE]))
        return stored.workloads if stored.stamp == stamp_of(files["task.py"]) else {}
    except (KeyError, ValueError, SyntaxError):
        return {}
