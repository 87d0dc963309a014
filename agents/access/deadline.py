"""Limits a model call as a whole. A client's own timeout starts again with every byte."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from flopsmith.protocol.errors import EnvironmentFault, UsageError

if TYPE_CHECKING:
    from httpx2 import Response

_REPLY_SECONDS = 600
_Result = TypeVar("_Result")


class OutOfTime(EnvironmentFault):
    """The caller's deadline came before the reply."""


class ReplyTimeout(Exception):
    """One request has taken all of its time."""


@dataclass(frozen=True)
class Caller:
    """Whoever waits for a reply."""

    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    notice: Callable[[str], None] = lambda text: None
    """Gets what the user should know about the call. The same text may come with each call."""
    retrying: Callable[[str], None] = lambda text: None
    """Gets the cause and the wait, before each retry."""

    def seconds_left(self) -> float:
        """Raises `OutOfTime` if there are none."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime("The time ran out before the model replied.")
        return seconds


UNHURRIED = Caller()


def reply_seconds() -> float:
    try:
        seconds = float(os.environ.get("FLOPSMITH_MODEL_TIMEOUT") or _REPLY_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise UsageError("FLOPSMITH_MODEL_TIMEOUT must be a number of seconds, up to 86400.")
    return seconds


class _Request:
    """A request under way, which another thread can end."""

    def __init__(self) -> None:
        self.is_abandoned = False
        self.connection: socket.socket | None = None

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.connection:
            with suppress(OSError):  # It has closed by itself.
                self.connection.shutdown(socket.SHUT_RDWR)


_CURRENT: ContextVar[_Request] = ContextVar("request")


def within(seconds: float, send: Callable[[], _Result]) -> _Result:
    """What `send` returns or raises, or else `ReplyTimeout` after `seconds`."""
    request, outcome = _Request(), futures.Future[_Result]()

    def work() -> None:
        _CURRENT.set(request)
        try:
            outcome.set_result(send())
        except BaseException as error:
            outcome.set_exception(error)

    # A daemon: a client that cannot be interrupted must not keep the process from ending.
    threading.Thread(target=copy_context().run, args=[work], daemon=True).start()
    try:
        if futures.wait([outcome], seconds).done:
            return outcome.result()
        raise ReplyTimeout(f"no whole reply in {seconds:g} s")
    finally:
        if not outcome.done():
            request.abandon()


def watch_response(response: "Response") -> None:
    """An HTTP client's hook with which `within` hangs up, so that the server stops generating."""
    if (request := _CURRENT.get(None)) and (stream := response.extensions.get("network_stream")):
        request.connection = stream.get_extra_info("socket")
    stop_if_abandoned()


def stop_if_abandoned() -> None:
    if (request := _CURRENT.get(None)) and request.is_abandoned:
        raise ReplyTimeout("nobody waits for this reply")
