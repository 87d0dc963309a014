"""Progress: each event goes to the run's log, and to whoever streams the graph."""

from contextlib import suppress
from typing import Any

import structlog
from langgraph.config import get_stream_writer

from flopsmith.graph.store.folder import LOG, RunFolder, writing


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
