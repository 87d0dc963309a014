"""Serves MCP calls one at a time, off the event loop, which is never kept waiting."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from flopsmith.protocol.errors import FlopsmithError

_POLL_SECONDS = 0.05
_POLLS_A_HEARTBEAT = 100
_Answer = TypeVar("_Answer")
Say = Callable[[str], None]


class CallQueue:
    def __init__(self) -> None:
        self._serving = threading.Lock()

    async def answer(self, context: Context, work: Callable[[Say], _Answer]) -> _Answer:
        """Does the work on a thread, and reports its progress until the call is withdrawn."""
        news: SimpleQueue[str] = SimpleQueue()
        answer: Future[_Answer] = Future()
        withdrawn = threading.Event()

        def say(text: str) -> None:
            if withdrawn.is_set():
                raise asyncio.CancelledError
            news.put(text)

        def when_free() -> None:
            with self._serving:
                try:
                    say("reading the task")
                    answer.set_result(work(say))
                except BaseException as error:
                    answer.set_exception(error)

        # A daemon, so that the server ends as soon as its client hangs up.
        threading.Thread(target=when_free, daemon=True).start()
        try:
            await _report_progress(context, news, answer)
            return answer.result()
        except FlopsmithError as error:
            raise ToolError(str(error)) from error
        finally:
            withdrawn.set()


async def _report_progress(context: Context, news: SimpleQueue[str], answer: Future[Any]) -> None:
    """Passes the news on, and repeats the last: clients give up on a call that falls silent."""
    text, steps, polls = "waiting for an earlier call", itertools.count(1), 0
    while not answer.done():
        await asyncio.sleep(_POLL_SECONDS)
        polls += 1
        if news.empty() and polls % _POLLS_A_HEARTBEAT == 0:
            await context.report_progress(next(steps), message=f"{text} (not done yet)")
        while not news.empty():
            text = news.get()
            await context.report_progress(next(steps), message=text)
