"""What the judge needs from a sandbox: start a worker, ask it things, stop it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from flopsmith.protocol.channel import Request
from flopsmith.protocol.codec import Json, encode
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.sandbox import Isolation

_Value = TypeVar("_Value")

INVENTORY_WORKER = "flopsmith.worker.inventory"
INVENTORY_SECONDS = 300.0
"""Long enough for the launcher to compile torch's bytecode, which it may do once."""


@dataclass(frozen=True)
class Cards:
    """The GPUs of one model that a worker has found, by the numbers that it saw."""

    numbers: Sequence[int]
    are_amd: bool
    workers_each: int
    """How many workers the memory of one card holds."""
    cores_each: int = 4
    """For a card to get more than one worker."""


@dataclass(frozen=True)
class Place:
    """Room for one worker. The default is the first, which every sandbox has."""

    card: int = 0
    seat: int = 0
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)
    readable: tuple[str, ...] = ()
    """Paths that this worker alone may read, such as an app's weights."""


class PlaceLost(EnvironmentFault):
    """A worker's node is gone, none is free, or it did not come up. No kernel is to blame."""


class WorkerLost(Exception):
    """The worker died or stopped answering. The message ends with the last of its output."""


class Worker(Protocol):
    def ask(self, request: Json, timeout: float) -> Json:
        """Sends one encoded request and waits for its reply. Raises `WorkerLost` or `PlaceLost`.

        The time that the worker waits for a lease on a GPU does not count.
        """

    def stop(self) -> None:
        """Ends the worker and all it started, and deletes its files. Safe to call twice."""


class Sandbox(Protocol):
    @property
    def isolation(self) -> Isolation: ...

    def start(self, module: str, place: Place | None = None) -> Worker:
        """Runs `python -m module` from a copy of `worker/`. Raises `EnvironmentFault`."""

    def places(self, cards: Cards | None) -> Sequence[Place]:
        """Where workers can run at the same time, best first. None is for work without a GPU."""

    def avoid(self, worker: Worker) -> bool:
        """Starts no more workers on this one's machine. False if there is no other."""


def ask_inventory(sandbox: Sandbox, request: Request[_Value]) -> _Value:
    """Starts `worker/inventory.py` for one request. Raises `WorkerLost`."""
    worker = sandbox.start(INVENTORY_WORKER)
    try:
        return request.read_reply(worker.ask(encode(request), INVENTORY_SECONDS))
    finally:
        worker.stop()
