"""Progress: each event goes to the run's log, and to whoever streams the graph."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import structlog
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers import LangChainTracer
from langchain_core.tracers.langchain import wait_for_all_tracers
from langgraph.config import get_config, get_stream_writer

from flopsmith.store.folder import LOG, RunFolder, writing

GRAPH_NAME = "flopsmith"

_Result = TypeVar("_Result")


def traced(name: str, inputs: dict[str, Any], work: Callable[[], _Result]) -> _Result:
    def call(_: dict[str, Any]) -> _Result:
        return work()

    return RunnableLambda(call, name=name).invoke(inputs)


def describe_trace(**metadata: Any) -> None:
    """Adds to the metadata of the current node, and of all that is above it in our graph."""
    callbacks = get_config().get("callbacks")
    for tracer in getattr(callbacks, "handlers", []):
        if isinstance(tracer, LangChainTracer):
            run = tracer.run_map.get(str(getattr(callbacks, "parent_run_id", None)))
            while run:
                run.add_metadata(metadata)
                run = None if run.name == GRAPH_NAME else tracer.run_map.get(str(run.parent_run_id))


def flush_traces(seconds: float) -> bool:
    """Whether the client was done in that time. Left alone, it retries for many minutes."""
    flushing = threading.Thread(target=wait_for_all_tracers, daemon=True)
    flushing.start()
    flushing.join(seconds)
    return not flushing.is_alive()


class Events:
    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.path / LOG
        # A logger of its own: structlog's global settings belong to the application.
        self._log = structlog.BoundLogger(
            structlog.ReturnLogger(),
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.JSONRenderer(),
            ],
            context={},
        )
        with writing(self._path), self._path.open("a+b") as log:
            log.seek(0)
            log.truncate(log.read().rfind(b"\n") + 1)  # A full disk can leave half a line.

    def send(self, event: str, **fields: Any) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as log:
            log.write(f"{self._log.info(event, **fields)}\n")
        with suppress(RuntimeError):  # Outside a graph, nobody streams.
            get_stream_writer()({"event": event, **fields})

    def working(self, text: str) -> None:
        self.send("working", text=text)
