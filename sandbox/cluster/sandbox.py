"""`ray`: workers on the nodes of a running cluster, each inside its node's `local` sandbox."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox.cluster.connection import cluster_address, join
from flopsmith.sandbox.cluster.roster import Roster
from flopsmith.sandbox.interface import Cards, Isolation, Place, PlaceLost, Worker, WorkerLost

# The node keeps the time limits, and the driver watches the node.
_NO_LIMIT_SECONDS = 1e6


@dataclass(frozen=True)
class _NodeWorker:
    driver: Worker
    node: str

    def ask(self, request: Message, timeout: float) -> Message:
        return dict(_order(self.driver, "ask", request=request, timeout=timeout)["reply"])

    def stop(self) -> None:
        self.driver.stop()


class RaySandbox:
    def __init__(self, python: Path | None) -> None:
        """Examines every node. `python` is a path on the nodes. Raises `EnvironmentFault`."""
        self._python = str(python) if python else None
        self._address = cluster_address()
        self._updating = threading.Lock()
        driver, nodes = join(self._address)
        try:
            self._roster = Roster(nodes, partial(self._examine, driver))
        finally:
            driver.stop()
        self.isolation = self._roster.isolation

    def start(self, module: str, place: Place | None = None) -> Worker:
        """Ray chooses the place."""
        with ExitStack() as undo:
            driver, nodes = join(self._address)
            undo.callback(driver.stop)
            with self._updating:
                self._roster.update(nodes, partial(self._examine, driver))
            if not (ids := self._roster.ids()):
                raise EnvironmentFault(f"No Ray node is left to work on. {self._roster.reasons()}")
            job = {"module": module, "python": self._python, "needs": self._roster.needs()}
            started = _order(driver, "start", nodes=ids, **job)
            if not self._roster.keeps_promise(Isolation(**started["isolation"])):
                self._roster.leave_out(started["node"], "it isolates less than it did.")
                raise PlaceLost(self._roster.reasons())
            undo.pop_all()
        return _NodeWorker(driver, started["node"])

    def places(self, cards: Cards | None) -> list[Place]:
        return [Place(seat=seat) for seat in range(self._roster.capacity())]

    def avoid(self, worker: Worker) -> bool:
        assert isinstance(worker, _NodeWorker)
        self._roster.leave_out(worker.node, "its card, torch or Triton is not that of the first.")
        return bool(self._roster.ids())

    def _examine(self, driver: Worker, nodes: list[str]) -> list[Message]:
        return list(_order(driver, "examine", nodes=nodes, python=self._python)["reports"])


def _order(driver: Worker, do: str, **arguments: Any) -> Message:
    try:
        outcome = driver.ask({"do": do, **arguments}, _NO_LIMIT_SECONDS)
    except WorkerLost as lost:
        raise PlaceLost(f"The connection to Ray was lost. Check `ray status`.\n{lost}") from lost
    if "place_lost" in outcome:
        raise PlaceLost(outcome["place_lost"])
    if "worker_lost" in outcome:
        raise WorkerLost(outcome["worker_lost"])
    return outcome
