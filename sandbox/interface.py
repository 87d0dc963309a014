"""What the judge needs from a sandbox: start a worker, ask it things, stop it."""

from dataclasses import dataclass
from typing import Protocol

from flopsmith.worker.wire import Message


@dataclass(frozen=True)
class Isolation:
    """What a sandbox enforces on this machine."""

    name: str
    """`local`, `docker` or `process`."""
    means: str
    """A few words for the first line of a run, such as `namespaces + Landlock`."""
    gaps: tuple[str, ...] = ()
    """What stays open, a sentence each."""
    admits_model_code: bool = True
    """False when nothing is isolated and the user did not ask for that."""

    def __str__(self) -> str:
        return f"{self.name} ({self.means})"


class WorkerLost(Exception):
    """The worker died or stopped answering. The message ends with the last of its output."""


class Worker(Protocol):
    def ask(self, request: Message, timeout: float) -> Message:
        """Send one request and wait for its reply. Raises `WorkerLost`."""

    def stop(self) -> None:
        """End the worker and all it started, and delete its files. Safe to call twice."""


class Sandbox(Protocol):
    @property
    def isolation(self) -> Isolation: ...

    def start(self, module: str) -> Worker:
        """Run `python -m module` from a copy of `worker/`. Raises `EnvironmentFault`."""
