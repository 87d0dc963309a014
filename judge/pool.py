"""Workers that have imported torch, kept for whichever task comes next."""

import threading
from contextlib import suppress
from typing import Self, TypeVar

from flopsmith.protocol.channel import Request
from flopsmith.protocol.codec import Malformed, encode
from flopsmith.protocol.errors import FlopsmithError, InternalError
from flopsmith.protocol.machine import Machine
from flopsmith.protocol.referee import DescribeMachine, Restart
from flopsmith.sandbox.interface import Cards, Place, PlaceLost, Sandbox, Worker, WorkerLost

_Value = TypeVar("_Value")

_OWN_SECONDS = 240.0
"""For the referee's own share of a request: the reference, and starting runners."""


class Connection:
    """The orchestrator's end of one worker, and so of the referee that it has forked last."""

    def __init__(self, worker: Worker, place: Place) -> None:
        self.worker, self.place = worker, place
        self._machine: Machine | None = None
        self.is_busy = False

    @property
    def machine(self) -> Machine:
        """The first reading waits until the worker has started."""
        try:
            self._machine = self._machine or self.ask(DescribeMachine())
        except WorkerLost as error:
            raise PlaceLost(f"{error}\nRun `flopsmith doctor` to find the cause.") from error
        return self._machine

    def ask(self, request: Request[_Value], kernel_seconds: float = 0) -> _Value:
        """`kernel_seconds` is the most that kernels may take in answering. Waiting is extra."""
        self.is_busy = True
        try:
            reply = self.worker.ask(encode(request), _OWN_SECONDS + kernel_seconds)
        finally:
            self.is_busy = False
        try:
            return request.read_reply(reply)
        except Malformed as error:
            raise InternalError.of(error, "reading a referee's reply") from error


class Pool:
    """One command's workers. Any thread may use it, and closing it ends them all."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._lock = threading.Lock()
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []
        self._starting = 0
        self.cards: Cards | None = None
        """Once a worker has found several. One that is given a card of its own sees no other."""
        self._homes: dict[object, Place] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def workers_in_use(self) -> int:
        with self._lock:
            return len(self._connections) - len(self._idle)

    def home_of(self, task: object) -> Place:
        """Where a task's first referee goes: to the card with the fewest tasks, until `leave`."""
        others = self.sandbox.places(self.cards)[1:] if self.cards else []
        with self._lock:
            taken = list(self._homes.values())
            return self._homes.setdefault(task, min([Place(), *others], key=taken.count))

    def leave(self, task: object) -> None:
        with self._lock:
            self._homes.pop(task, None)

    def start_one(self) -> None:
        """Lets a worker import torch while the caller does something else."""
        connection = self.take(Place())
        with self._lock:
            self._idle.append(connection)

    def take(self, place: Place) -> Connection:
        """A worker whose referee has seen no task. Give it to `put_back` or `drop`."""
        with self._lock:
            for connection in reversed(self._idle):
                if connection.place == place:
                    self._idle.remove(connection)
                    return connection
            self._starting += 1
        try:
            connection = Connection(self.sandbox.start("flopsmith.worker.serve", place), place)
        finally:
            with self._lock:
                self._starting -= 1
        with self._lock:
            self._connections.add(connection)
        return connection

    def put_back(self, connection: Connection) -> None:
        # On a cluster, whoever is starting a worker may be waiting for this one's node.
        if not (connection.is_busy or self._starting):
            with suppress(WorkerLost, FlopsmithError):
                connection.ask(Restart())
                with self._lock:
                    if connection in self._connections:
                        self._idle.append(connection)
                        return
        self.drop(connection)

    def drop(self, connection: Connection) -> None:
        with self._lock:
            self._connections.discard(connection)
        connection.worker.stop()

    def drop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            self.drop(connection)

    def close(self) -> None:
        """Further use starts new workers."""
        with self._lock:
            connections, self._connections, self._idle = self._connections, set(), []
        for connection in connections:
            connection.worker.stop()
