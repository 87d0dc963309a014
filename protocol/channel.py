"""Requests and replies, and the socket that carries them as length-prefixed JSON."""

import json
import select
import socket
import struct
import time
import typing
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypeVar

from flopsmith.protocol.codec import Json, decode, encode
from flopsmith.protocol.errors import (
    Disturbed,
    EnvironmentFault,
    FlopsmithError,
    InternalError,
    UsageError,
)
from flopsmith.protocol.failures import Failure, Refused

MAX_MESSAGE_BYTES = 32 * 2**20
_HEADER = struct.Struct("!I")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Answer:
    value: Json


@dataclass(frozen=True)
class Fault:
    """An error on its way to the process that asked."""

    whose: Literal["usage", "environment", "internal", "disturbed"]
    message: str

    @classmethod
    def of(cls, error: FlopsmithError | Disturbed) -> Self:
        if isinstance(error, UsageError):
            return cls("usage", str(error))
        if isinstance(error, InternalError):
            return cls("internal", str(error))
        return cls("disturbed" if isinstance(error, Disturbed) else "environment", str(error))

    def as_error(self) -> Exception:
        kinds = {"usage": UsageError, "internal": InternalError, "disturbed": Disturbed}
        return kinds.get(self.whose, EnvironmentFault)(self.message)


Reply = Answer | Failure | Fault


class Request(Generic[_Value]):
    """The base of a dataclass that asks for a `_Value`."""

    def answer(self, value: _Value) -> Answer:
        """For the side that serves it. mypy holds `value` to the request's declared type."""
        return Answer(encode(value))

    def read_reply(self, data: Json) -> _Value:
        """For the side that asked. Raises the reply's error or `Refused`, or else `Malformed`."""
        reply = decode(Reply, data)
        if isinstance(reply, Failure):
            raise Refused.of(reply)
        if isinstance(reply, Fault):
            raise reply.as_error()
        (declared,) = typing.get_args(type(self).__orig_bases__[0])  # type: ignore[attr-defined]
        value: _Value = decode(declared, reply.value)
        return value


class ChannelClosed(Exception):
    """The other end is gone, or sent something that is not a message."""


class Channel:
    """One end of a conversation. Waiting past a timeout raises `TimeoutError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, timeout: float | None = None) -> None:
        """`message` is a value of the protocol, or one that is already encoded."""
        is_encoded = isinstance(message, dict)
        if isinstance(message, Answer):  # Its value is encoded, and may be large.
            message, is_encoded = encode(Answer(None)) | {"value": message.value}, True
        body = json.dumps(message if is_encoded else encode(message)).encode()
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(_HEADER.pack(len(body)) + body)
        except TimeoutError:
            raise
        except OSError as error:
            raise ChannelClosed(str(error)) from error

    def has_message(self, within: float) -> bool:
        """Whether a message begins to arrive in that many seconds, or the other end closes."""
        events = select.poll()
        try:
            events.register(self._socket, select.POLLIN)
        except ValueError as error:
            raise ChannelClosed(str(error)) from error
        return bool(events.poll(1000 * within))

    def receive(self, timeout: float | None = None) -> Json:
        deadline = None if timeout is None else time.monotonic() + timeout
        (size,) = _HEADER.unpack(self._read(_HEADER.size, deadline))
        if size > MAX_MESSAGE_BYTES:
            raise ChannelClosed(f"a message of {size} bytes is over the limit")
        try:
            message = json.loads(self._read(size, deadline))
        except (ValueError, RecursionError) as error:
            raise ChannelClosed("the message is not JSON") from error
        if not isinstance(message, dict):
            raise ChannelClosed("the message is not a JSON object")
        return message

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int, deadline: float | None) -> bytes:
        data = bytearray()
        while len(data) < size:
            left = None if deadline is None else max(deadline - time.monotonic(), 1e-3)
            try:
                self._socket.settimeout(left)
                chunk = self._socket.recv(size - len(data))
            except TimeoutError:
                raise
            except OSError as error:
                raise ChannelClosed(str(error)) from error
            if not chunk:
                raise ChannelClosed("the other end closed the connection")
            data += chunk
            if deadline is not None and len(data) < size and time.monotonic() > deadline:
                raise TimeoutError
        return bytes(data)
