"""Length-prefixed JSON over a socket. The other end may be hostile, so nothing is unpickled."""

import json
import socket
import struct
import time
from typing import Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 32 * 2**20
_HEADER = struct.Struct("!I")


def plain(value: object) -> object:
    """As a message can carry it: a scalar as it is, anything else as text."""
    return value if isinstance(value, int | float | str | None) else str(value)


class ChannelClosed(Exception):
    """The other end is gone, or sent something that is not a message."""


class Channel:
    """One end of a conversation. Waiting past a timeout raises `TimeoutError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message, timeout: float | None = None) -> None:
        body = json.dumps(message).encode()
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(_HEADER.pack(len(body)) + body)
        except TimeoutError:
            raise
        except OSError as error:
            raise ChannelClosed(str(error)) from error

    def receive(self, timeout: float | None = None) -> Message:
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
