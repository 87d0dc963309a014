"""One call of the graph. It gives each node its run, and lets go of the run when it ends."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.config import get_config, get_stream_writer

from flopsmith.protocol.errors import FlopsmithError
from flopsmith.store.events import Events


class _Folder(Protocol):
    path: Path

    def discard_if_unused(self) -> None: ...


class Work(Protocol):
    """What a graph's nodes get beside the state: a run, or the acceleration of a model."""

    events: Events

    @property
    def folder(self) -> _Folder: ...


_Work = TypeVar("_Work", bound=Work)
NodeFunction = Callable[[Any, Any], Any]
Opener = Callable[[Mapping[str, Any]], AbstractContextManager[_Work]]
"""Opens the work for the first node that is called, given that node's input."""

_LATEST: "WeakValueDictionary[Path | str, Invocation[Any]]" = WeakValueDictionary()
"""By run folder, and by the id of the node that opens it, as the folder may be still to come."""


class Invocation(BaseCallbackHandler, Generic[_Work]):
    """Travels with a call as a callback, and so can keep its nodes from starting new work.

    A cancelled call cannot stop its nodes' threads, so the last of them to leave closes the run.
    """

    raise_error = run_inline = True

    def __init__(self, open_run: Opener[_Work], take_up: Callable[[_Work], None]) -> None:
        """`take_up` is called once the work is open, before its first node."""
        self._open_run, self._take_up = open_run, take_up
        self._run: _Work | None = None
        self._to_close = ExitStack()
        self._opening, self._counting = threading.Lock(), threading.Lock()
        self._nodes_at_work = 0
        self._has_ended = False
        self._closed = threading.Event()

    def call(self, node: NodeFunction, state: Mapping[str, Any]) -> Any:
        """Calls a node with the run. Its error is an event too: LangGraph's server hides it."""
        with self._at_work():
            try:
                return node(self._opened_run(state), state)
            except FlopsmithError as error:
                if self._run is None:
                    get_stream_writer()({"event": "error", "message": str(error)})
                    raise
                with suppress(FlopsmithError):  # If the log cannot be written, `error` comes first.
                    self._run.events.send("error", message=str(error))
                self._run.folder.discard_if_unused()
                raise

    def end(self) -> None:
        with self._counting:
            self._has_ended = True
            is_idle = not self._nodes_at_work
        if is_idle:
            self._close()

    def _stop_if_ended(self, *_: Any, **__: Any) -> None:
        if self._has_ended:
            # Not an Exception, so nothing retries it or blames it on a model or a kernel.
            raise asyncio.CancelledError

    on_chain_start = on_chat_model_start = on_tool_start = _stop_if_ended

    def _opened_run(self, state: Mapping[str, Any]) -> _Work:
        with self._opening:
            if self._run is None:
                wait_until_left(node_id := get_config()["metadata"]["langgraph_checkpoint_ns"])
                _LATEST[node_id] = self
                with ExitStack() as on_failure:
                    run = on_failure.enter_context(self._open_run(state))
                    _LATEST[run.folder.path] = self
                    self._take_up(run)
                    self._run, self._to_close = run, on_failure.pop_all()
            return self._run

    @contextmanager
    def _at_work(self) -> Iterator[None]:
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
                self._close()

    def _close(self) -> None:
        try:
            self._to_close.close()
        finally:
            self._closed.set()


class InInvocation(Runnable[Any, Any]):
    """Makes a function of the run and the state into a node of the graph."""

    def __init__(self, node: NodeFunction) -> None:
        self._node = node

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        handlers = reversed(getattr(get_config()["callbacks"], "handlers", []))
        invocation = next(handler for handler in handlers if isinstance(handler, Invocation))
        return invocation.call(self._node, input)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        # On a thread of its own: asyncio's few would cap the width of a round.
        thread = ThreadPoolExecutor(1)
        work = thread.submit(copy_context().run, self.invoke, input)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(work)


def wait_until_left(place: Path | str) -> None:
    """Waits for a cancelled call, which holds its folder until it has stored its last answer."""
    if (invocation := _LATEST.get(place)) and invocation._has_ended:
        invocation._closed.wait()
