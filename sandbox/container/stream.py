"""Turns a container's stdin, stdout and stderr into a line and an output tail."""

import socket
import threading
from contextlib import suppress
from typing import Any

from docker.models.containers import Container
from docker.utils.socket import STDOUT, SocketError, frames_iter

from flopsmith.worker.isolation.linux import Tail


class Attachment:
    """Make it before the container starts, so that nothing is missed."""

    def __init__(self, container: Container) -> None:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        # Kept, because the connection closes with it.
        self._response = container.attach_socket(params=streams)
        self._engine: Any = getattr(self._response, "_sock", self._response)
        self.line, self._far_end = socket.socketpair()
        self.output = Tail()
        self._pumps = [
            threading.Thread(target=pump, daemon=True) for pump in (self._send, self._receive)
        ]
        for pump in self._pumps:
            pump.start()

    def close(self) -> None:
        for connection in (self._engine, self._far_end):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for pump in self._pumps:
            pump.join()
        self._far_end.close()
        self._engine.close()

    def _send(self) -> None:
        with suppress(OSError):
            while chunk := self._far_end.recv(65536):
                self._engine.sendall(chunk)

    def _receive(self) -> None:
        with suppress(OSError, SocketError):
            frames = frames_iter(self._engine, tty=False)  # type: ignore[no-untyped-call]
            for stream, chunk in frames:
                if stream == STDOUT:
                    self._far_end.sendall(chunk)
                else:
                    self.output.add(chunk)
        with suppress(OSError):
            self._far_end.shutdown(socket.SHUT_RDWR)
