"""The Ray driver of one worker, as a program, and the actor that hosts the worker on its node.

`ray.init` takes over signals, logging and stdout, and ends the process when the cluster's head is
lost. None of that may happen to the orchestrator, or to a program that embeds it.
"""

import importlib
import os
import select
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, assert_never

import ray
from ray.exceptions import GetTimeoutError, RayError

from flopsmith.protocol import sandbox as requests
from flopsmith.protocol.channel import Answer, Channel, ChannelClosed, Fault, Request
from flopsmith.protocol.codec import Json, decode, encode
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError
from flopsmith.sandbox.environment import node_files
from flopsmith.sandbox.interface import (
    INVENTORY_SECONDS,
    INVENTORY_WORKER,
    Place,
    Worker,
    WorkerLost,
)
from flopsmith.sandbox.local import local_sandbox
from flopsmith.worker.isolation.linux import connect

_Value = TypeVar("_Value")
_ToNode = requests.StartWorker | requests.Forward
_ToDriver = requests.JoinCluster | requests.ProbeNodes | _ToNode

_FREE_PLACE_SECONDS = 20.0
_PING_SECONDS = 10.0
_SILENCE_SECONDS = 60.0
_STOP_SECONDS = 10.0
_DYING_SECONDS = 2.0
_MOST_PROBES_AT_ONCE = 32
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Actor:
    """Ray sends this class to a node by value, so it may use no name that flopsmith defines."""

    host: Any = None

    def ask(self, request: Json, files: dict[str, bytes]) -> Json:
        """The first request brings flopsmith's files, which are on disk only while it is served."""
        if self.host:
            return self.host.reply(request)
        with tempfile.TemporaryDirectory(prefix="flopsmith-") as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            sys.path.insert(0, folder)  # Ahead of any other version that the node has.
            self.host = importlib.import_module("flopsmith.sandbox.ray_driver").NodeHost()
            sys.path.remove(folder)
            return self.host.reply(request)

    def ping(self) -> None:
        pass

    def stop(self) -> None:
        if self.host and self.host.worker:
            self.host.worker.stop()


class NodeHost:
    """In the actor: one worker, in the node's `local` sandbox."""

    worker: Worker | None = None

    def reply(self, data: Json) -> Json:
        request: _ToNode = decode(_ToNode, data)
        try:
            if isinstance(request, requests.StartWorker):
                return encode(request.answer(self._start(request)))
            return encode(request.answer(self._forward(request)))
        except FlopsmithError as error:
            return encode(Fault("environment", str(error)))

    def _start(self, request: requests.StartWorker) -> requests.StartedWorker:
        # Ray hides no card on a node with RAY_EXPERIMENTAL_NOSET_*, which serving images often set.
        gpus = ",".join(map(str, ray.get_gpu_ids()))
        variables = dict.fromkeys(_VISIBILITY, gpus) if gpus else {}
        place = Place(variables=variables, readable=request.readable)
        sandbox = local_sandbox(Path(request.python) if request.python else None)
        self.worker = sandbox.start(request.module, place)
        return requests.StartedWorker(ray.get_runtime_context().get_node_id(), sandbox.isolation)

    def _forward(self, request: requests.Forward) -> requests.Forwarded:
        assert self.worker
        try:
            return requests.Forwarded(self.worker.ask(request.request, request.timeout))
        except WorkerLost as error:
            return requests.Forwarded(lost=str(error))


class _ActorHandle:
    """In the driver: an actor on one of the request's nodes. Its loss is an `EnvironmentFault`."""

    def __init__(self, request: requests.StartWorker) -> None:
        remote: Any = ray.remote(Actor)
        self._actor = remote.options(
            label_selector={"ray.io/node-id": f"in({','.join(request.nodes)})"},
            scheduling_strategy="SPREAD",
            max_concurrency=3,  # A request, a ping and a stop.
            num_cpus=request.cpus,
            num_gpus=request.gpus,
        ).remote()

    def ask(self, request: Request[_Value]) -> _Value:
        """Time limits are the node's to keep: only it knows how long a worker waits for a GPU."""
        is_first = isinstance(request, requests.StartWorker)
        try:
            if is_first:
                self._wait_for_room()
            call = self._actor.ask.remote(encode(request), node_files() if is_first else {})
            while not ray.wait([call], timeout=_PING_SECONDS)[0]:
                ray.get(self._actor.ping.remote(), timeout=_SILENCE_SECONDS)
            answer = request.read_reply(ray.get(call))
            if isinstance(answer, requests.Forwarded) and answer.lost is not None:
                # A node that goes down may kill the worker a moment before the actor.
                time.sleep(_DYING_SECONDS)
                ray.get(self._actor.ping.remote(), timeout=_SILENCE_SECONDS)
        except RayError as error:
            raise EnvironmentFault(
                f"A Ray node or its actor was lost. Check `ray status`.\n{error}"
            ) from error
        return answer

    def stop(self) -> None:
        # Ray would end the actor anyway, but not so gently that the worker's files are removed.
        with suppress(RayError):
            ray.get(self._actor.stop.remote(), timeout=_STOP_SECONDS)

    def _wait_for_room(self) -> None:
        try:
            ray.get(self._actor.ping.remote(), timeout=_FREE_PLACE_SECONDS)
        except GetTimeoutError:
            raise EnvironmentFault(
                "The Ray cluster has no room for a worker. "
                "`ray status` shows what holds its GPUs and CPUs."
            ) from None


class _Driver:
    """Serves the orchestrator's requests, until that closes the channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._actor: _ActorHandle | None = None

    def serve(self) -> None:
        watcher = threading.Thread(target=self._exit_when_closed, daemon=True)
        watcher.start()
        with suppress(ChannelClosed):
            while True:
                try:
                    self._channel.send(self._answer(decode(_ToDriver, self._channel.receive())))
                except EnvironmentFault as fault:
                    self._channel.send(Fault.of(fault))
        watcher.join(2 * _STOP_SECONDS)

    def _answer(self, request: _ToDriver) -> Answer:
        match request:
            case requests.JoinCluster(address):
                return request.answer(_join(address))
            case requests.ProbeNodes(nodes, python):
                with ThreadPoolExecutor(_MOST_PROBES_AT_ONCE) as threads:
                    return request.answer(list(threads.map(partial(_probe, python), nodes)))
            case requests.StartWorker():
                self._actor = _ActorHandle(request)
                return request.answer(self._actor.ask(request))
            case requests.Forward():
                assert self._actor
                return request.answer(self._actor.ask(request))
        assert_never(request)

    def _exit_when_closed(self) -> None:
        events = select.poll()
        events.register(self._channel.fileno(), select.POLLRDHUP)
        events.poll()
        try:
            if self._actor:
                self._actor.stop()
        finally:
            os._exit(0)  # Ray frees what a driver held.


def _join(address: str) -> list[requests.Node]:
    try:
        ray.init(address, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise EnvironmentFault(str(error)) from error
    return [
        requests.Node(node["NodeID"], node["NodeManagerHostname"], cpus, gpus)
        for node in ray.nodes()
        for cpus, gpus in [[int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU")]]
        if node["Alive"]
    ]


def _probe(python: str | None, node: str) -> requests.Isolation | str:
    start, probe = requests.StartWorker(INVENTORY_WORKER, python, [node]), requests.Probe()
    actor = _ActorHandle(start)
    try:
        isolation = actor.ask(start).isolation
        forwarded = actor.ask(requests.Forward(encode(probe), INVENTORY_SECONDS))
    except EnvironmentFault as fault:
        return str(fault)
    finally:
        actor.stop()
    if forwarded.lost is not None:
        return forwarded.lost
    missing = ", ".join(probe.read_reply(forwarded.reply).missing)
    return f"it lacks {missing}. Install that there, or pass --python." if missing else isolation


if __name__ == "__main__":
    _Driver(connect()).serve()
