"""What the referee asks of a runner. The replies come from a process that holds a candidate."""

import math
from dataclasses import dataclass, field
from typing import Literal

from flopsmith.protocol.channel import Request
from flopsmith.protocol.domain import SizeLimit
from flopsmith.protocol.export import ExportRequest
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import CounterReport, DryRun
from flopsmith.protocol.machine import Card
from flopsmith.protocol.measurements import StepReport, Trace
from flopsmith.protocol.model import AppJobs
from flopsmith.protocol.recording import ExampleReport, ImportJob
from flopsmith.protocol.step import MoreSteps, RunSteps

DeviceName = Literal["cuda", "cpu", "meta"]
CopyKind = Literal["order", "cast", "pad"]
NAN_AS_INTEGER = 85


@dataclass(frozen=True)
class TensorLayout:
    """A tensor without its values, which lie at `offset` in the runner's shared memory."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.strides, self.offset, math.prod(self.shape))
        if len(self.shape) != len(self.strides) or not all(0 <= n < 2**62 for n in numbers):
            raise ValueError("no tensor has this layout")


@dataclass(frozen=True)
class Dtype:
    name: str
    of_triton: bool = False


@dataclass(frozen=True)
class Container:
    kind: Literal["tuple", "list", "dict"]
    items: "list[Argument]"
    keys: tuple[str, ...] = ()


Argument = TensorLayout | Dtype | Container | bool | int | float | str | None

Step = tuple[int, str, float]
"""Which tensor, in the order of `tensors_in`; an action of `worker.transforms`; by how much."""
Transform = list[Step]


@dataclass(frozen=True)
class Configure:
    """A runner's first message, which has no reply."""

    device: DeviceName
    card: Card
    tf32: bool
    weights: dict[str, int] | None = None
    """Those that a kernel may prepare, each with its place in a call. None with no WEIGHTS."""


@dataclass(frozen=True)
class CompileOnly(Request[DryRun]):
    """A dry run: calls the kernel on tensors without values, and compiles what it launches."""

    source: str
    inputs: list[Argument]
    """The arguments of each call."""
    count: bool
    """Whether to count each launch's traffic and arithmetic."""
    for_a_gpu: bool
    """Whether the kernel will really run, and so needs its launchers built too."""


@dataclass(frozen=True)
class SizeReport:
    failure: Failure | None = None
    limits: list[SizeLimit] = field(default_factory=list)
    is_whole: bool = True
    """False if some calls could not be followed, or not in the time that there was."""


@dataclass(frozen=True)
class GrowSizes(Request[SizeReport]):
    """Compares a kernel with the original at ever larger sizes, on tensors without values."""

    source: str
    shapes: list[dict[str, bool | int | float | str | None]]
    """Of the task in the runner's folder, to start from."""


@dataclass(frozen=True)
class Prepare(Request[None]):
    """Starts the GPU or the interpreter. No kernel is loaded yet, so a failure is the machine's."""

    sealed: bool
    timed: bool


@dataclass(frozen=True)
class Load(Request[int]):
    """Imports a kernel, and returns its number. Only a parameter search loads more than one."""

    source: str
    gpu_seconds: float | None = None
    """The runner ends itself if work that it has queued keeps the GPU for longer."""


@dataclass(frozen=True)
class Ping(Request[None]):
    """Fails once an illegal access has left the process without a usable GPU."""


@dataclass(frozen=True)
class Record(Request[ExampleReport]):
    """Runs the user's example, and notes its calls."""

    source: str
    job: ImportJob
    seconds: float
    """After which the example is stopped, and the calls so far are reported."""


@dataclass(frozen=True)
class Stage(Request[None]):
    """Copies arguments out of shared memory, and keeps them under `key`."""

    key: str
    arguments: Argument
    rolled: list[tuple[int, str, int]] = field(default_factory=list)
    """The tensors that come empty: the place of each, a staged tensor's key, how far to roll it."""


@dataclass(frozen=True)
class Follow:
    """Has the interpreter follow a call, and refuse any access out of bounds."""

    most_steps: int
    backwards: bool = False
    """Programs, and the lanes of a store, go in falling order."""


@dataclass(frozen=True)
class Execution:
    """What the interpreter saw in a call that it followed."""

    steps: int = 0
    widest: int = 0
    """The most lanes in one access."""
    lines: list[int] = field(default_factory=list)
    """Of the kernel's file, those that ran."""
    cut_short: list[str] = field(default_factory=list)
    """The kernels' arguments of which some elements were touched, but not the last."""
    order_may_matter: bool = False
    """Programs of one launch shared an element that one of them wrote."""
    lost_update: int | None = None
    """The line of a store that changes what its program read and another program wrote."""
    converts_nan: int | None = None
    """The line on which a NaN was cast to an integer, and became `NAN_AS_INTEGER`."""
    tested: list[tuple[int, int]] = field(default_factory=list)
    """An input, in the order of `tensors_in`, and an integer that its values are tested for."""
    unread: list[tuple[int, int, int]] = field(default_factory=list)
    """An input, and the start and end of a run of its elements that no kernel touched."""


@dataclass(frozen=True)
class CallReport:
    """What the runner saw during one untimed call. The referee draws the conclusions."""

    results: list[TensorLayout]
    """The outputs, followed by the inputs that are `mutated`. Perhaps only samples of them."""
    structure: str
    layouts: list[TensorLayout]
    """Of the outputs as they were returned."""
    launches: int
    native: bool
    """Whether it has built CUDA or HIP code."""
    trace: Trace | None
    """Of a second call, for native code, whose launches cannot be intercepted."""
    computed: dict[str, int | None]
    """The operators that did more than allocate, fill, view or copy, each with its line."""
    on_constants: list[str]
    """Those that did so on constants alone, which is a way to fill."""
    copies: dict[CopyKind, tuple[str, int | None]]
    """For each kind of copy that changed something, its first operator and line."""
    writes: int
    """How many operators wrote anything."""
    by_pytorch: list[int]
    """The results that PyTorch made from the inputs, with no help from a launch."""
    aliases: list[int]
    """The outputs that share memory with an input."""
    in_place: list[int]
    """The outputs that share memory with a mutated input."""
    mutated: list[int]
    changed: list[int]
    """The inputs that it changed although they are not `mutated`."""
    overrun: str | None
    """Where it wrote into a guard band."""
    clobbered: bool
    """Whether it overwrote the result of the call before."""
    configs: int
    """The most that an autotuner had to choose from, if the call named a `config`."""
    kernels: list[str] = field(default_factory=list)
    """The Triton kernels that this runner has launched, in any call so far."""
    floats: list[list[float]] = field(default_factory=list)
    """The Python floats in the result. Its other plain values are in `structure`."""
    overwrites_upstream: bool = False
    """Whether its backward pass changed an upstream gradient, which is none of `changed`."""
    execution: Execution = field(default_factory=Execution)


@dataclass(frozen=True)
class Call(Request[CallReport]):
    """One watched call, on staged arguments."""

    key: str
    transform: Transform
    mutated: list[int] | None
    """The inputs that are results too. With None, any that the call changes."""
    scrambled: bool = False
    """All data is scrambled except during a launch or a traced operator."""
    same_address: bool = False
    sampling: tuple[int, int] | None = None
    """A seed and a count, if only a sample of each result is to come back."""
    config: int | None = None
    """Taken in place of an autotuner's choice."""
    zero_bands: bool = False
    lean: bool = False
    """Operators are only named. Otherwise every intermediate is kept, three times over."""
    follow: Follow | None = None


@dataclass(frozen=True)
class StartTimer(Request[None]):
    traced: bool
    patience_seconds: float = 0
    """How long to wait for the trace's last records, beyond the usual."""


@dataclass(frozen=True)
class PrepareTurn(Request[None]):
    """Prepares the weights of a turn's calls, before the runner learns their other inputs."""

    key: str
    transforms: list[Transform]
    """The steps that alter weights."""


@dataclass(frozen=True)
class TimeCalls(Request[None]):
    """One turn: a timed call for each transform of the staged arguments."""

    key: str
    mutated: list[int]
    transforms: list[Transform]
    layout: int
    """Every contender puts its buffers at the same offsets for the same number."""
    checked: bool
    """Whether to keep the results, for `Inspect`."""
    kernels: list[int] | None = None
    """Which one makes each call, if not the last one loaded."""


@dataclass(frozen=True)
class Inspect(Request[list[list[TensorLayout]]]):
    """Samples of the last turn's results. The seeds are sent only now, when its calls are over."""

    key: str
    seeds: list[int]
    keep: int | None = None
    """The call whose whole results are to be kept, in place of any earlier one's."""


@dataclass(frozen=True)
class StopTimer(Request[Trace]):
    pass


@dataclass(frozen=True)
class SendKept(Request[list[TensorLayout]]):
    key: str


@dataclass(frozen=True)
class TimeHost(Request[float]):
    """The median microseconds that the host takes for a call, among calls in a row."""

    key: str
    calls: int


@dataclass(frozen=True)
class DescribeStep(Request[StepReport]):
    """Untimed calls of a training step, on staged arguments."""

    key: str


@dataclass(frozen=True)
class StartProfiler(Request[None]):
    """Starts a vendor's profiler on the kernel, and returns when that only lacks the GPU."""

    source: str
    keys: list[str]
    kernel_names: list[str]
    seconds: float


@dataclass(frozen=True)
class FinishProfiler(Request[CounterReport]):
    pass


@dataclass(frozen=True)
class SanitizerReport:
    ran: bool
    """Whether memcheck reached a verdict."""
    failure: Failure | None = None
    gap: str | None = None
    """What was left unchecked, and why."""


@dataclass(frozen=True)
class Sanitize(Request[SanitizerReport]):
    source: str
    keys: list[str]
    seconds: float


RunnerRequest = (
    CompileOnly
    | GrowSizes
    | Prepare
    | Load
    | Ping
    | Record
    | Stage
    | Call
    | StartTimer
    | PrepareTurn
    | TimeCalls
    | Inspect
    | StopTimer
    | SendKept
    | TimeHost
    | DescribeStep
    | StartProfiler
    | FinishProfiler
    | Sanitize
    | RunSteps
    | MoreSteps
    | ExportRequest
    | AppJobs
)
