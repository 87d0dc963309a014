"""What the judge needs from a sandbox: start a worker, ask it things, stop it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import EnvironmentFault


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


@dataclass(frozen=True)
class Cards:
    """The GPUs of one model that a worker has found, by the numbers that it saw."""

    numbers: Sequence[int]
    are_amd: bool
    workers_each: int
    """How many workers the memory of one card holds."""


@dataclass(frozen=True)
class Place:
    """Room for one worker. The default is the first, which every sandbox has."""

    card: int = 0
    seat: int = 0
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)


class PlaceLost(EnvironmentFault):
    """A worker's node is gone, none is free, or it did not come up. No kernel is to blame."""


class WorkerLost(Exception):
    """The worker died or stopped answering. The message ends with the last of its output."""


class Worker(Protocol):
    def ask(self, request: Message, timeout: float) -> Message:
        """Send one request and wait for its reply. Raises `WorkerLost` or `PlaceLost`.

        The time that the worker waits for its turn on a GPU does not count.
        """

    def stop(self) -> None:
        """End the worker and all it started, and delete its files. Safe to call twice."""


class Sandbox(Protocol):
    @property
    def isolation(self) -> Isolation: ...

    def start(self, module: str, place: Place | None = None) -> Worker:
        """Run `python -m module` from a copy of `worker/`. Raises `EnvironmentFault`."""

    def places(self, cards: Cards | None) -> Sequence[Place]:
        """Where workers can run at the same time, best first. None is for work without a GPU."""

    def avoid(self, worker: Worker) -> bool:
        """Start no more workers on this one's machine. False if there is no other."""
