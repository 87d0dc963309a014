"""A run's events, which go to its log and to whoever listens, and its spans in a trace."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from langchain_core.runnables import RunnableLambda
from langchain_core.tracers import LangChainTracer
from langgraph.config import get_config, get_stream_writer

from flopsmith.store.run_folder import LOG, writing

GRAPH_NAME, MODEL_GRAPH_NAME = "flopsmith", "flopsmith.accelerate"

Listener = Callable[[dict[str, Any]], None]
_Result = TypeVar("_Result")


class Events:
    """Sends each event to `log.jsonl`, to the listener, and to the graph's custom stream."""

    def __init__(self, run: Path, listener: Listener | None) -> None:
        self._path, self._listener = run / LOG, listener
        self._noticed: set[str] = set()
        with writing(self._path), self._path.open("a+b") as log:
            log.seek(0)
            log.truncate(log.read().rfind(b"\n") + 1)  # A full disk can leave half a line.

    def send(self, name: str, **fields: Any) -> None:
        event, now = {"event": name, **fields}, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        with writing(self._path), self._path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(event | {"level": "info", "timestamp": now}) + "\n")
        if self._listener:
            self._listener(event)
        with suppress(RuntimeError):  # Outside a graph, nobody streams.
            get_stream_writer()(event)

    def working(self, text: str) -> None:
        self.send("working", text=text)

    def notice(self, text: str) -> None:
        self.send("notice", text=text)

    def notice_once(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self.notice(text)


def traced(name: str, inputs: dict[str, Any], work: Callable[[], _Result]) -> _Result:
    """Does `work` as a span of the current trace."""
    return RunnableLambda[Any, _Result](lambda _: work(), name=name).invoke(inputs)


def describe_trace(**metadata: Any) -> None:
    """Adds to the metadata of the current node, and of all that is above it in our graph."""
    callbacks = get_config().get("callbacks")
    for tracer in getattr(callbacks, "handlers", []):
        if isinstance(tracer, LangChainTracer):
            run = tracer.run_map.get(str(getattr(callbacks, "parent_run_id", None)))
            while run:
                run.add_metadata(metadata)
                is_top = run.name in (GRAPH_NAME, MODEL_GRAPH_NAME)
                run = None if is_top else tracer.run_map.get(str(run.parent_run_id))
