"""One call of the graph: it opens a run when a node needs it, and lets go of it when it ends."""

import threading
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_config

from flopsmith.graph.cast import Cast
from flopsmith.graph.context import Run
from flopsmith.graph.retiming import retime_if_moved
from flopsmith.store.events import describe_trace
from flopsmith.store.folder import RunFolder

_VISITS: "WeakValueDictionary[Path, Visit]" = WeakValueDictionary()
"""The latest in each run folder."""


class Visit(BaseCallbackHandler):
    """A cancelled call cannot stop its nodes' threads, so the last of them to leave clears up.

    It travels with the call as a callback, and so can keep those threads from starting new work.
    """

    raise_error = run_inline = True

    def __init__(self, cast: Cast, held: RunFolder | None = None) -> None:
        """`held` is a folder that the caller has opened, and will close."""
        self._cast, self._folder = cast, held
        self._run: Run | None = None
        self._to_close = ExitStack()
        self._opening, self._counting = threading.Lock(), threading.Lock()
        self._nodes_at_work = 0
        self._has_ended = False
        self._free = threading.Event()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        with self._counting:
            self._stop_if_ended()
            self._nodes_at_work += 1
        try:
            yield
        finally:
            with self._counting:
                self._nodes_at_work -= 1
                is_last = self._has_ended and not self._nodes_at_work
            if is_last:
                self._clear_up()

    def _stop_if_ended(self, *_: Any, **__: Any) -> None:
        if self._has_ended:
            # Not an Exception, so nothing retries it or blames it on a model or a kernel.
            raise CancelledError

    on_chain_start = on_chat_model_start = on_tool_start = _stop_if_ended

    def folder(self, find: Callable[[], RunFolder]) -> RunFolder:
        with self._opening:
            if self._folder is None:
                self._folder = find()
                self._to_close.callback(self._folder.close)
                _VISITS[self._folder.path] = self
            return self._folder

    def run(self, folder: RunFolder) -> Run:
        with self._opening:
            if self._run is None:
                run = Run(self._cast, folder)
                self._to_close.callback(run.close)
                task, target = run.manifest.task.name, run.device.target
                describe_trace(task=task, target=target, model=self._cast.name)
                retime_if_moved(run)
                self._run = run
            return self._run

    def end(self) -> None:
        with self._counting:
            self._has_ended = True
            is_idle = not self._nodes_at_work
        if is_idle:
            self._clear_up()

    def _clear_up(self) -> None:
        try:
            self._to_close.close()
        finally:
            self._free.set()


def current_visit() -> Visit:
    handlers = getattr(get_config()["callbacks"], "handlers", [])
    return next(each for each in reversed(handlers) if isinstance(each, Visit))


def wait_until_left(folder: Path) -> None:
    """A cancelled run holds its folder until it has stored the answer that it was waiting for."""
    if (visit := _VISITS.get(folder)) and visit._has_ended:
        visit._free.wait()
