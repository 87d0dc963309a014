"""Whole models: the user's app, PyTorch's settings for its step, and the scan of its regions."""

import re
from dataclasses import dataclass, field
from typing import Literal, TypeVar, get_args

from flopsmith.protocol.channel import Request
from flopsmith.protocol.machine import Card, Ceilings

_Value = TypeVar("_Value")

Compiler = Literal["eager", "compiled", "coordinate-descent", "max-autotune"]
Graphs = Literal["none", "captured", "reduce-overhead"]
COMPILERS: tuple[Compiler, ...] = get_args(Compiler)
SETTING_SECONDS = 180.0
"""For one setting to compile and warm up."""
BUILD_SECONDS = 900.0
"""For the app to load its model and make its first steps."""
MOST_TASKS, TASK_SECONDS = 12, 120.0


@dataclass(frozen=True)
class AppSources:
    """The user's script with `build` and `step`, and all that it needs."""

    name: str
    entry: str
    """The script's place in `files`, such as `project/app.py`."""
    files: dict[str, str]
    links: dict[str, str] = field(default_factory=dict)
    """Weights and data that are not copied: by their place beside `files`, their real paths."""
    readable: tuple[str, ...] = ()
    """What its sandbox shows, read-only."""
    variables: dict[str, str] = field(default_factory=dict)
    """Those of the environment that it names, and that can hold no key."""


@dataclass(frozen=True)
class Setting:
    """One way for PyTorch to run a step."""

    compiler: Compiler = "eager"
    graphs: Graphs = "none"
    """`captured` is one CUDA graph of the whole step, and `reduce-overhead` Inductor's own."""
    scope: Literal["step", "model"] = "step"
    """What is compiled. A step that calls its model again and again is left to Python."""

    @property
    def uses_graphs(self) -> bool:
        return self.graphs != "none"

    def __str__(self) -> str:
        suffixes = {
            "none": "",
            "captured": " + CUDA graph",
            "reduce-overhead": " + reduce-overhead",
        }
        return self.compiler + suffixes[self.graphs]


@dataclass(frozen=True)
class SettingTime:
    setting: Setting
    time_us: float | None = None
    """Wall time of one step."""
    problem: str | None = None
    """Why it has no time."""
    seconds: float = 0
    """What it took to build, compile and warm up."""
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Region:
    """A module class or a Python function, with all its calls of one signature.

    Times, bytes and launches are those of all its calls in one step, backward passes included.
    """

    name: str
    """Of the class or function. Several regions may have the same."""
    id: str
    """Unique in the app, fit to name a folder, and the same with and without a GPU."""
    calls: int
    time_us: float
    floor_us: float
    basis: Literal["measured", "share", "estimated"]
    """`share`: a part of the time is its share of kernels that other code has a part in too."""
    limit: Literal["memory", "compute", "launch"]
    """What sets the floor."""
    bytes: int
    """What any kernel must read and write: inputs, outputs and the weights that are used."""
    matrix_flops: int
    launches: float
    mode: Literal["forward", "training"] = "forward"
    where: str = ""
    """Its modules' path, such as `model.layers.*.mlp`, or the function's file and line."""
    signature: str = ""
    """Its first tensor argument, such as `bfloat16[4, 2048, 768]`."""
    inside: dict[str, int] = field(default_factory=dict)
    """By the `id` of each region that encloses it, how many of its calls lie there."""
    task: str | None = None
    """Its task folder, relative to the scan's folder."""
    served: float = 0
    """The share of its calls that the task stands for. The others differ, as in a dtype."""
    no_task: str | None = None
    """Why it has none."""

    @property
    def headroom_us(self) -> float:
        """Calls times the distance to the floor, by which regions are ranked."""
        return self.time_us - self.floor_us


@dataclass(frozen=True)
class Scan:
    """Where the best setting spends the time of one step."""

    basis: Literal["measured", "estimated"]
    best: Setting
    time_us: float
    floor_us: float
    """Of the step, if every region were at its floor and the rest stayed as it is."""
    outside_us: float
    """The time in no region."""
    settings: list[SettingTime]
    regions: list[Region]
    """The most headroom first."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rates:
    """What `profiler/` takes a card to reach, for floors and estimates in the sandbox."""

    bytes_per_s: float
    matrix_flops: dict[str, float]
    """By the name of the operands' dtype, and for `tf32`. Others run at `vector_flops`."""
    vector_flops: float
    efficiency: float
    """The share of these that PyTorch's own kernels reach."""
    launch_us: float
    host_launch_us: float


@dataclass(frozen=True)
class AppSetup:
    app: AppSources
    card: Card
    on_gpu: bool


@dataclass(frozen=True)
class AppRequest(Request[_Value]):
    """The base of what the orchestrator asks of a referee about an app."""

    setup: AppSetup


@dataclass(frozen=True)
class MeasureCard(AppRequest[Ceilings]):
    pass


@dataclass(frozen=True)
class RegionMark:
    """The line of a task.py that makes it a region's."""

    calls: int
    """In one step."""
    cuda_graphs: bool
    timed_share: float = 1
    """How much of the model's call BENCH is, by the sizes of its axes."""

    def __str__(self) -> str:
        share = f', "timed_share": {self.timed_share:.6f}' * (self.timed_share < 1)
        return f'REGION = {{"calls": {self.calls}, "cuda_graphs": {self.cuda_graphs}{share}}}'


def region_in(task_source: str) -> RegionMark | None:
    share = r'(?:, "timed_share": (0\.\d*[1-9]\d*))?'
    line = rf'^REGION = \{{"calls": (\d+), "cuda_graphs": (True|False){share}\}}'
    found = re.search(line, task_source, re.MULTILINE)
    return RegionMark(int(found[1]), found[2] == "True", float(found[3] or 1)) if found else None


@dataclass(frozen=True)
class Origin:
    """Where in the app an operator of a compiled graph was called."""

    lines: tuple[int, ...]
    """A checksum for each frame's file and line, the innermost last."""
    module: str


@dataclass(frozen=True)
class KernelTime:
    """What one step spends in one kernel of a compiled graph, or, with no origins, outside all."""

    origins: list[Origin]
    is_library: bool
    in_backward: bool
    time_us: float
    launches: float


@dataclass(frozen=True)
class Trials:
    settings: list[SettingTime]
    best: Setting
    time_us: float
    kernels: list[KernelTime]
    """Of the best setting, run without CUDA graphs."""


@dataclass(frozen=True)
class ScanReport:
    scan: Scan
    tasks: dict[str, dict[str, str | None]]
    """By a region's id, its task's files. None is the app's own file of that name."""


@dataclass(frozen=True)
class ScanApp(AppRequest[ScanReport]):
    rates: Rates
    compilers: tuple[Compiler, ...]
    seconds: float
    only: Setting | None = None
    time_us: float | None = None
    """Of a step in the `only` setting, if that is known."""
    wanted: tuple[str, ...] = ()
    """The ids or names of regions that get a task however low they rank."""
    module: str | None = None
    """The text of a module whose `apply` the model is given to."""


ModelRequest = MeasureCard | ScanApp


@dataclass(frozen=True)
class AppJob(Request[_Value]):
    """The base of what a referee asks of a runner that holds an app."""


@dataclass(frozen=True)
class Started:
    samples: list[list[list[float]]]
    """For each of the first steps, some values of each output, weight and gradient."""
    model_calls: int
    peak_bytes: int
    reserved_bytes: int
    host_bytes: int


@dataclass(frozen=True)
class StartApp(AppJob[Started]):
    """Builds the model and makes its first steps."""

    entry: str
    setting: Setting | None
    """None for a scan of its regions, for which nothing is compiled."""
    steps: int
    module: str | None = None


@dataclass(frozen=True)
class TimeSteps(AppJob[float]):
    """Microseconds of wall time a step."""


@dataclass(frozen=True)
class TraceSteps(AppJob[list[KernelTime]]):
    pass


@dataclass(frozen=True)
class FindRegions(AppJob[Scan]):
    rates: Rates
    compilers: tuple[Compiler, ...]
    trials: Trials | None
    """None with no GPU."""


@dataclass(frozen=True)
class RecordRegions(AppJob[None]):
    """Makes one more step, and keeps the arguments of these regions' calls."""

    ids: list[str]


@dataclass(frozen=True)
class WrittenTask:
    files: dict[str, str] = field(default_factory=dict)
    served: float = 0
    problem: str | None = None


@dataclass(frozen=True)
class WriteTask(AppJob[WrittenTask]):
    id: str
    project: dict[str, str]
    cuda_graphs: bool


AppJobs = StartApp | TimeSteps | TraceSteps | FindRegions | RecordRegions | WriteTask


def only_calls_original(kernel_source: str, names: list[str]) -> bool:
    """Whether it is a region's start as that was written, which is the reference itself."""
    passed = ",".join(names)
    as_written = f"fromregion_originalimportoriginaldefrun({passed}):returnoriginal({passed})"
    return "".join(kernel_source.split()).replace(",)", ")") == as_written
