"""The messages between the parts of a sandbox: launcher, supervisor, inventory and Ray."""

import enum
from dataclasses import dataclass
from typing import Literal

from flopsmith.protocol.channel import Request
from flopsmith.protocol.codec import Json


@dataclass(frozen=True)
class Isolation:
    """What a sandbox enforces on this machine."""

    name: str
    """`local`, `docker`, `ray` or `process`."""
    means: str
    """A few words for the first line of a run, such as `namespaces + Landlock`."""
    gaps: tuple[str, ...] = ()
    """What stays open, a sentence each."""
    admits_model_code: bool = True
    """False when nothing is isolated and the user did not ask for that."""

    def __str__(self) -> str:
        return f"{self.name} ({self.means})"


class Namespaces(enum.IntEnum):
    """How much of the machine is replaced. Each level includes those below it."""

    NONE = 0
    NETWORK = 1
    FILES = 2
    PROCESSES = 3


@dataclass(frozen=True)
class LaunchPlan:
    """The launcher's argument: which worker to start, and how to isolate it."""

    module: str
    tree: str
    """The folder to delete at the end. It holds `code`, `scratch` and `root`."""
    bytecode: str
    """The folder for bytecode that cannot lie beside its source."""
    namespaces: int
    landlock: bool
    hidden: list[str]
    personal: list[str]
    """Both as `confinement.readable_paths` takes them."""
    readable: tuple[str, ...] = ()
    """Shown besides."""


@dataclass(frozen=True)
class RunnerStatus:
    output: str = ""
    """The end of its stdout and stderr."""
    cause: str | None = None
    """Why it has ended, such as `crashed with SIGSEGV`."""


@dataclass(frozen=True)
class Supervise(Request[RunnerStatus | None]):
    """The referee's order to a runner's supervisor. `thaw` gets no reply."""

    order: Literal["freeze", "pause", "thaw", "report", "explain", "stop"]
    """The first two get no status. `explain` waits for a runner that is dying."""


@dataclass(frozen=True)
class ProbeReport:
    landlock: int
    """Its version, or 0."""
    missing: list[str]
    """Which of torch, Triton and NumPy are not installed."""


@dataclass(frozen=True)
class Probe(Request[ProbeReport]):
    """Imports nothing. If it is answered, the isolation around the worker works."""


@dataclass(frozen=True)
class Inventory:
    """What a kernel would find in a sandbox."""

    python: str
    versions: dict[str, str]
    """Of the packages that can be imported, and of the tools that run."""
    gpus: list[str]
    errors: dict[str, str]
    """Why a package cannot be imported, and under `gpu` why there is none."""


@dataclass(frozen=True)
class TakeInventory(Request[Inventory]):
    pass


@dataclass(frozen=True)
class Node:
    """A live node of a Ray cluster."""

    id: str
    name: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class JoinCluster(Request[list[Node]]):
    """The first request to a Ray driver. Any of them replies with a `Fault` for a lost node."""

    address: str


@dataclass(frozen=True)
class ProbeNodes(Request[list[Isolation | str]]):
    """For each node, how it isolates a worker, or why it cannot run one."""

    nodes: list[str]
    python: str | None


@dataclass(frozen=True)
class StartedWorker:
    node: str
    isolation: Isolation


@dataclass(frozen=True)
class StartWorker(Request[StartedWorker]):
    """On whichever of `nodes` Ray finds `cpus` and `gpus` free."""

    module: str
    python: str | None
    nodes: list[str]
    cpus: int = 0
    gpus: int = 0
    readable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Forwarded:
    reply: Json = None
    lost: str | None = None
    """How the worker ended, if it gave no reply."""


@dataclass(frozen=True)
class Forward(Request[Forwarded]):
    """Carries a request to the worker on its node."""

    request: Json
    timeout: float
