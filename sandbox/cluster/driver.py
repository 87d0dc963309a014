"""A Ray driver for one worker, run as a process of its own with a line as its stdin.

`ray.init` takes over signals, logging and stdout, and ends the process when the cluster's head is
lost. None of that may happen to the orchestrator, or to a program that embeds it.
"""

import os
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError

from flopsmith.protocol.channel import Channel, ChannelClosed
from flopsmith.protocol.codec import Message
from flopsmith.sandbox import staging
from flopsmith.sandbox.cluster import actor
from flopsmith.worker.isolation.linux import connect

_FREE_PLACE_SECONDS = 20.0
_PROBE_SECONDS = 120.0
_PULSE_SECONDS = 10.0
_SILENCE_SECONDS = 60.0
_STOP_SECONDS = 10.0
_DYING_SECONDS = 2.0
_MOST_PROBES_AT_ONCE = 32


class _Driver:
    """Each public method but `stop` is a request."""

    def __init__(self) -> None:
        self._actors: list[Any] = []

    def join(self, address: str) -> Message:
        try:
            ray.init(address, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, RayError) as error:
            return {"error": str(error)}
        cloudpickle.register_pickle_by_value(actor)
        alive = (node for node in ray.nodes() if node["Alive"])
        return {"nodes": [_described(node) for node in alive]}

    def examine(self, nodes: list[str], python: str | None) -> Message:
        def probe(node: str) -> Message:
            handle = self._new_actor([node], num_cpus=0)
            report = _start(handle, "flopsmith.worker.isolation.probe", python)
            if "isolation" in report:
                report |= _outcome(handle, handle.ask.remote({}, _PROBE_SECONDS))
            _stop(handle)
            return report

        with ThreadPoolExecutor(_MOST_PROBES_AT_ONCE) as threads:
            return {"reports": list(threads.map(probe, nodes))}

    def start(self, module: str, python: str | None, nodes: list[str], needs: Message) -> Message:
        return _start(self._new_actor(nodes, **needs), module, python)

    def ask(self, request: Message, timeout: float) -> Message:
        handle = self._actors[-1]
        outcome = _outcome(handle, handle.ask.remote(request, timeout))
        if "worker_lost" in outcome:
            # A node that goes down may kill the worker a moment before the actor.
            time.sleep(_DYING_SECONDS)
            if "place_lost" in (pulse := _outcome(handle, handle.locate.remote())):
                return pulse
        return outcome

    def stop(self) -> None:
        if self._actors:
            _stop(self._actors[-1])

    def _new_actor(self, nodes: list[str], **needs: Any) -> Any:
        kind: Any = ray.remote(actor.Actor)
        handle = kind.options(
            label_selector={"ray.io/node-id": f"in({','.join(nodes)})"},
            scheduling_strategy="SPREAD",
            max_concurrency=3,  # A request, a check of its pulse, and a stop.
            **needs,
        ).remote()
        self._actors.append(handle)
        return handle


def _described(node: Message) -> Message:
    cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
    return {"id": node["NodeID"], "name": node["NodeManagerHostname"], "cpus": cpus, "gpus": gpus}


def _start(handle: Any, module: str, python: str | None) -> Message:
    try:
        place: Message = ray.get(handle.locate.remote(), timeout=_FREE_PLACE_SECONDS)
    except GetTimeoutError:
        return {
            "place_lost": "The Ray cluster has no room for a worker. "
            "`ray status` shows what holds its GPUs and CPUs."
        }
    except RayError as error:
        return _lost(error)
    call = handle.start.remote(staging.node_files(), module=module, python=python)
    return _outcome(handle, call) | place


def _outcome(handle: Any, call: Any) -> Message:
    """Time limits are the node's to keep, since only it knows how long a worker waits its turn."""
    try:
        while not ray.wait([call], timeout=_PULSE_SECONDS)[0]:
            ray.get(handle.locate.remote(), timeout=_SILENCE_SECONDS)
        return dict(ray.get(call))
    except RayError as error:
        return _lost(error)


def _lost(error: Exception) -> Message:
    return {"place_lost": f"A Ray node or its actor was lost. Check `ray status`.\n{error}"}


def _stop(handle: Any) -> None:
    """Ray would end the actor anyway, but not so gently that the worker's files are removed."""
    with suppress(RayError):
        ray.get(handle.stop.remote(), timeout=_STOP_SECONDS)


def _leave_when_cut(line: Channel, driver: _Driver) -> None:
    events = select.poll()
    events.register(line.fileno(), select.POLLRDHUP)
    events.poll()
    try:
        driver.stop()
    finally:
        os._exit(0)  # Ray frees what a driver held.


def _serve() -> None:
    line, driver = connect(), _Driver()
    watcher = threading.Thread(target=_leave_when_cut, args=(line, driver), daemon=True)
    watcher.start()
    with suppress(ChannelClosed):
        while True:
            request = line.receive()
            line.send(getattr(driver, request.pop("do"))(**request))
    watcher.join(2 * _STOP_SECONDS)


if __name__ == "__main__":
    _serve()
