"""`ray`: workers on the nodes of a running cluster, each inside its node's `local` sandbox.

Ray itself is used only by `ray_driver.py`, in a process for each worker.
"""

import importlib.util
import logging
import os
import re
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from flopsmith.protocol.channel import Request
from flopsmith.protocol.codec import Json, encode
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.sandbox import (
    Forward,
    Isolation,
    JoinCluster,
    Node,
    ProbeNodes,
    StartWorker,
)
from flopsmith.sandbox.connection import start_subprocess_worker
from flopsmith.sandbox.environment import variables_matching
from flopsmith.sandbox.interface import Cards, Place, PlaceLost, Worker, WorkerLost

_Value = TypeVar("_Value")
_Prober = Callable[[list[str]], list[Isolation | str]]
"""From the ids of nodes to the answer to `ProbeNodes`."""

_CPUS_A_WORKER = 2
_CONNECT_SECONDS = 3.0
_JOIN_SECONDS = 30.0
# The node keeps the time limits, and the driver watches the node.
_NO_LIMIT_SECONDS = 1e6
_PASSED_ON = re.compile(r"RAY_\w+|PATH|HOME|USER|TMPDIR|LANG|LD_LIBRARY_PATH")
_REMEDY = (
    "flopsmith starts none: set RAY_ADDRESS to the HOST:PORT of one that is running "
    "(`ray start --head` makes one), or use --sandbox local."
)


class RaySandbox:
    def __init__(self, python: Path | None) -> None:
        """Probes every node. `python` is a path on the nodes. Raises `EnvironmentFault`."""
        self._python = str(python) if python else None
        self._address = _cluster_address()
        self._updating = threading.Lock()
        driver, nodes = _join(self._address)
        try:
            self._nodes = UsableNodes(nodes, partial(self._probe, driver))
        finally:
            driver.stop()
        self.isolation = self._nodes.isolation

    def start(self, module: str, place: Place | None = None) -> Worker:
        """Ray chooses the place."""
        usable = self._nodes
        with ExitStack() as undo:
            driver, nodes = _join(self._address)
            undo.callback(driver.stop)
            with self._updating:
                usable.update(nodes, partial(self._probe, driver))
            if not (ids := usable.ids()):
                raise EnvironmentFault(f"No Ray node is left to work on. {usable.reasons()}")
            needs = usable.cpus, usable.gpus, place.readable if place else ()
            started = _ask(driver, StartWorker(module, self._python, ids, *needs))
            if not usable.has_no_new_gaps(started.isolation):
                usable.leave_out(started.node, "it isolates less than it did.")
                raise PlaceLost(usable.reasons())
            undo.pop_all()
        return _NodeWorker(driver, started.node)

    def places(self, cards: Cards | None) -> list[Place]:
        return [Place(seat=seat) for seat in range(self._nodes.capacity())]

    def avoid(self, worker: Worker) -> bool:
        assert isinstance(worker, _NodeWorker)
        self._nodes.leave_out(worker.node, "its card, torch or Triton is not that of the first.")
        return bool(self._nodes.ids())

    def _probe(self, driver: Worker, nodes: list[str]) -> list[Isolation | str]:
        return _ask(driver, ProbeNodes(nodes, self._python))


@dataclass(frozen=True)
class _NodeWorker:
    driver: Worker
    node: str

    def ask(self, request: Json, timeout: float) -> Json:
        forwarded = _ask(self.driver, Forward(request, timeout))
        if forwarded.lost is not None:
            raise WorkerLost(forwarded.lost)
        return forwarded.reply

    def stop(self) -> None:
        self.driver.stop()


class UsableNodes:
    """The nodes that get workers. One that joins later must isolate as well as the first did."""

    def __init__(self, nodes: Sequence[Node], probe: _Prober) -> None:
        self.gpus = int(any(node.gpus for node in nodes))
        """What one worker reserves, as is `cpus`."""
        self._alive: list[Node] = []
        self._left_out: dict[str, str] = {}
        self._admitted: set[str] = set()
        found = self._probe_new(nodes, probe)
        if not found:
            raise EnvironmentFault(f"No node of the Ray cluster can run a worker. {self.reasons()}")
        able = [node for node in found.values() if node.admits_model_code] or [*found.values()]
        self.isolation = _weakest(able, left_out=len(self._alive) - len(able))
        self._open_gaps = {gap for node in able for gap in node.gaps}
        self._admit(found)
        self.cpus = 0 if self.gpus else min(_CPUS_A_WORKER, *(node.cpus for node in self._usable()))

    def update(self, nodes: Sequence[Node], probe: _Prober) -> None:
        self._admit(self._probe_new(nodes, probe))

    def ids(self) -> list[str]:
        return [node.id for node in self._usable()]

    def capacity(self) -> int:
        """How many workers they hold."""
        return sum(node.gpus if self.gpus else node.cpus // self.cpus for node in self._usable())

    def has_no_new_gaps(self, isolation: Isolation) -> bool:
        return set(isolation.gaps) <= self._open_gaps

    def leave_out(self, node_id: str, reason: str) -> None:
        name = next((node.name for node in self._alive if node.id == node_id), "")
        self._left_out[node_id] = f"Node {node_id[:8]} ({name}) is left out: {reason}"
        logging.getLogger(__name__).warning("%s", self._left_out[node_id])

    def reasons(self) -> str:
        """Why the last few nodes were left out."""
        none = f"None that is alive has {'GPUs' if self.gpus else 'CPUs'}. Check `ray status`."
        return "\n".join(list(self._left_out.values())[-3:]) or none

    def _usable(self) -> list[Node]:
        usable = self._admitted - self._left_out.keys()
        return [node for node in self._alive if node.id in usable]

    def _probe_new(self, nodes: Sequence[Node], probe: _Prober) -> dict[str, Isolation]:
        self._alive = [node for node in nodes if (node.gpus if self.gpus else node.cpus)]
        known = self._admitted | self._left_out.keys()
        new = [node.id for node in self._alive if node.id not in known]
        found = {}
        for node_id, report in zip(new, probe(new), strict=True):
            if isinstance(report, str):
                self.leave_out(node_id, report)
            else:
                found[node_id] = report
        return found

    def _admit(self, found: dict[str, Isolation]) -> None:
        for node_id, isolation in found.items():
            if self.has_no_new_gaps(isolation):
                self._admitted.add(node_id)
            else:
                self.leave_out(node_id, f"it has {isolation.means}, which is less than the others.")


def _weakest(nodes: Sequence[Isolation], left_out: int) -> Isolation:
    weakest = max(nodes, key=lambda node: len(node.gaps))
    count = f"{len(nodes)} node{'s' * (len(nodes) > 1)}"
    count += f", {left_out} left out" if left_out else ""
    gaps = tuple(
        gap if number == len(nodes) else f"On {number} of {len(nodes)} nodes: {gap}"
        for gap, number in Counter(gap for node in nodes for gap in node.gaps).items()
    )
    return Isolation("ray", f"{count}; {weakest.means}", gaps, weakest.admits_model_code)


def _ask(driver: Worker, request: Request[_Value]) -> _Value:
    try:
        return request.read_reply(driver.ask(encode(request), _NO_LIMIT_SECONDS))
    except WorkerLost as lost:
        raise PlaceLost(f"The connection to Ray was lost. Check `ray status`.\n{lost}") from lost
    except EnvironmentFault as fault:
        raise PlaceLost(str(fault)) from None


def _cluster_address() -> str:
    if importlib.util.find_spec("ray") is None:
        raise EnvironmentFault("--sandbox ray needs Ray. Run `pip install 'flopsmith[ray]'`.")
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        with suppress(Exception):  # Ray Client does not tell.
            return str(ray.get_runtime_context().gcs_address)
    return os.environ.get("RAY_ADDRESS", "").strip() or "auto"


def _join(address: str) -> tuple[Worker, list[Node]]:
    """A new driver, and the nodes that are alive."""
    if known := _last_started() if address == "auto" else address:
        _require_listener(known)
    variables = variables_matching(_PASSED_ON) | {
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
        "RAY_ADDRESS": address,
        "RAY_USAGE_STATS_ENABLED": "0",
        # Else, under `uv run`, Ray uploads the working directory, with any keys in it.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    command = [sys.executable, "-m", "flopsmith.sandbox.ray_driver"]
    driver, request = start_subprocess_worker(command, Path("/"), variables), JoinCluster(address)
    try:
        return driver, request.read_reply(driver.ask(encode(request), _JOIN_SECONDS))
    except (WorkerLost, EnvironmentFault) as error:
        driver.stop()
        raise EnvironmentFault(
            f"No Ray cluster answers ({address}). {_REMEDY}\n{str(error)[-1000:]}"
        ) from None


def _last_started() -> str | None:
    """Where `auto` leads if no head runs here: to the last `ray start`, which may have died."""
    for name in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):
            if name.read_bytes() == b"gcs_server\n":
                return None
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with suppress(OSError):
        return Path(folder, "ray", "ray_current_cluster").read_text().strip()
    return None


def _require_listener(address: str) -> None:
    # Ray itself tries a dead address for minutes, and takes `local` as an order to start one.
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        port = url.port or (10001 if url.scheme == "ray" else None)
        if url.scheme not in ("", "ray") or not url.hostname or port is None:
            raise ValueError("that is neither HOST:PORT nor ray://HOST:PORT")
        socket.create_connection((url.hostname, port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise EnvironmentFault(
            f"No Ray cluster answers at {address}: {error}. {_REMEDY}"
        ) from error
