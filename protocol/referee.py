"""What the orchestrator asks of a referee."""

import re
from dataclasses import astuple, dataclass, field
from typing import Literal

from flopsmith.protocol.channel import Request
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.export import ExportRequest, ListedShape
from flopsmith.protocol.failures import Failure, Note
from flopsmith.protocol.launches import CounterReport, DryRun
from flopsmith.protocol.machine import Card, Ceilings, Machine
from flopsmith.protocol.measurements import Benchmark
from flopsmith.protocol.model import ModelRequest
from flopsmith.protocol.objective import Goal, Mode
from flopsmith.protocol.recording import ImportJob
from flopsmith.protocol.step import JudgeStep

DEFAULT_TIMEOUT = 120.0
"""Seconds for one candidate."""

Language = Literal["triton", "native", "mixed"]
ShapeValues = dict[str, bool | int | float | str | None]


def size_range(value: object) -> tuple[int, int] | None:
    """The ends of a range such as "1..4096". None for any other value."""
    found = re.fullmatch(r"(\d{1,10}) *\.\. *(\d{1,10})", value) if isinstance(value, str) else None
    return (int(found[1]), int(found[2])) if found and 0 < int(found[1]) < int(found[2]) else None


def shape_text(shape: ShapeValues) -> str:
    """As `--shape` takes it."""
    return ",".join(f"{name}={value}" for name, value in shape.items())


@dataclass(frozen=True)
class DescribeMachine(Request[Machine]):
    pass


@dataclass(frozen=True)
class Restart(Request[None]):
    """Ends this referee and its runners. The worker forks the next, which has seen no task."""


@dataclass(frozen=True)
class ImportedTask:
    files: dict[str, str]
    notes: list[Note]


@dataclass(frozen=True)
class ImportTask(Request[ImportedTask]):
    """Writes the `task.py` of a task that came in another format."""

    files: dict[str, str]
    job: ImportJob
    card: Card
    on_gpu: bool
    seconds: float


@dataclass(frozen=True)
class Work:
    """What the task needs at its BENCH shapes, whatever the kernel."""

    input_bytes: int = 0
    redundant_bytes: int = 0
    """Half of each triangular or symmetric matrix, and of the rows that indices or a mask choose.

    Also the gradients that may be one tensor.
    """
    output_bytes: int = 0
    matrix_flops: int = 0
    operators: list[str] = field(default_factory=list)
    """The PyTorch operators that the reference runs, views and allocations left out."""
    steps: list[tuple[int, int]] = field(default_factory=list)
    """For each of them, the bytes that it reads and writes, and its matrix FLOPs."""
    reread_bytes: int = 0
    """What a backward pass is taken to read again of the forward pass's data: its largest input."""
    selections: int = 0
    """How many of its calls have indices or masks, by which a kernel may skip work."""

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Trait:
    """Something that host code can ask of one argument, and the answer in one call."""

    argument: int | str
    """Its position in the call, or its keyword."""
    kind: Literal["rows", "columns", "elements", "dtype", "value"]
    """Rows and columns are the first and the last axis."""
    value: bool | int | str

    @property
    def key(self) -> tuple[int | str, str]:
        return self.argument, self.kind


@dataclass(frozen=True)
class BenchWorkload:
    """One BENCH shape, with what the task needs there."""

    shape: ShapeValues
    work: Work
    weight: float = 1
    mode: Mode = "forward"
    wrt: list[str] = field(default_factory=list)
    """In training mode, the arguments and weights that need gradients."""
    signature: str = ""
    """The call there, with its dtypes."""
    function: str = "run"
    traits: list[Trait] = field(default_factory=list)

    @property
    def label(self) -> str:
        return shape_text(self.shape)

    def value_of(self, trait: Trait) -> bool | int | str | None:
        """This call's answer to the same question."""
        return next((own.value for own in self.traits if own.key == trait.key), None)


@dataclass(frozen=True)
class OpenedTask:
    """The referee's report on a task and its starting kernel."""

    failure: Failure | None
    dry_run: DryRun
    signature: str
    functions: list[str]
    """Those that the task calls, if not `run`."""
    workloads: list[BenchWorkload]
    tf32: bool = False
    library_calls: bool = False
    has_reference: bool = True
    """False if the original is Triton code."""
    memory_share: float = 0
    """How much of the GPU's memory is taken, now that the task is open."""
    preparable: list[str] = field(default_factory=list)
    """The weights that a kernel's `prepare` may take."""


@dataclass(frozen=True)
class OpenTask(Request[OpenedTask]):
    files: dict[str, str]
    start: str
    card: Card
    on_gpu: bool
    seconds: float
    """The starting kernel's time limit."""
    is_a_problem: bool = False
    """The original has no calls but the task's own, so no others are tried."""


@dataclass(frozen=True)
class Accuracy:
    """The worst error against float64 over all calls, in units of which 3 are allowed."""

    max_units: float
    l2_units: float
    calls: int


@dataclass(frozen=True)
class Evaluation:
    """The referee's report on one candidate."""

    correct: bool | None
    """None for a kernel that compiles, but cannot be run without a GPU."""
    failure: Failure | None
    dry_run: DryRun = field(default_factory=DryRun)
    benchmarks: list[Benchmark] = field(default_factory=list)
    """One for each BENCH shape, on a GPU."""
    accuracy: Accuracy | None = None
    language: Language = "triton"
    sanitized: bool = False
    notes: list[Note] = field(default_factory=list)
    domain: Domain = field(default_factory=Domain)
    dropped: list[ListedShape] = field(default_factory=list)
    """The task's shapes that the original cannot take, and at which nothing was checked."""


@dataclass(frozen=True)
class Evaluate(Request[Evaluation]):
    source: str
    best: str | None
    """A third kernel to time it against."""
    seconds: float
    thorough: bool = True
    """If not, a kernel that cannot become the best gets only plain calls and a short timing."""
    timed: bool = True
    goal: Goal = "device"
    with_peers: bool = False
    """The compiles of `torch.compile` that are ready take part in the benchmark."""


@dataclass(frozen=True)
class DryRunKernels(Request[list[DryRun]]):
    sources: list[str]
    seconds: float
    workload: int | None = None
    """An index into BENCH, if only that shape is wanted."""


@dataclass(frozen=True)
class QuickTime:
    """A look at one variant in a parameter search. It is never reported as a result."""

    time_us: float | None = None
    dropped: str | None = None
    """Why the variant has no time."""


@dataclass(frozen=True)
class TimeQuickly(Request[list[QuickTime]]):
    sources: list[str]
    workload: int | None = None


@dataclass(frozen=True)
class ReadCounters(Request[CounterReport]):
    source: str
    kernel_names: list[str]
    seconds: float


@dataclass(frozen=True)
class Compiles:
    """Where `torch.compile` stands with the task's reference. Each compile goes by its setting."""

    ready: list[str] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CompilePeers(Request[Compiles]):
    """Lets `torch.compile` work on for about that long."""

    seconds: float
    tuned: bool = True
    """If not, only its default is compiled. A referee's first request decides."""


@dataclass(frozen=True)
class FindMissingCompiler(Request[str | None]):
    """What is needed before CUDA or HIP can be built for the card, if anything is."""


@dataclass(frozen=True)
class MeasureCeilings(Request[Ceilings]):
    pass


RefereeRequest = (
    DescribeMachine
    | Restart
    | ImportTask
    | OpenTask
    | Evaluate
    | DryRunKernels
    | TimeQuickly
    | ReadCounters
    | CompilePeers
    | FindMissingCompiler
    | MeasureCeilings
    | ExportRequest
    | JudgeStep
    | ModelRequest
)
