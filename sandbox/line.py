"""The orchestrator's end of the line to a worker, wherever that runs."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from flopsmith.sandbox.interface import WorkerLost
from flopsmith.worker.process.tail import Tail
from flopsmith.worker.wire import Channel, ChannelClosed, Message


class LineWorker:
    def __init__(self, line: socket.socket, output: Tail, clean_up: Callable[[], str]) -> None:
        """`clean_up` is called once, after the line is cut, and says how the worker ended."""
        self._line = line
        self._channel = Channel(line)
        self._output = output
        self._clean_up = clean_up
        self._ending: str | None = None
        self._asking = threading.Lock()
        self._stopping = threading.Lock()

    def ask(self, request: Message, timeout: float) -> Message:
        with self._asking:
            try:
                self._channel.send(request, timeout)
                return self._channel.receive(timeout)
            except TimeoutError:
                self.stop()
                raise self._lost(f"gave no answer in {timeout:g} s") from None
            except ChannelClosed:
                self.stop()
                raise self._lost(self._ending) from None
            except KeyboardInterrupt:
                self.stop()  # Its late reply would be taken for that of the next request.
                raise

    def stop(self) -> None:
        with self._stopping:
            if self._ending is None:
                with suppress(OSError):  # Unlike closing, this wakes a thread that is asking.
                    self._line.shutdown(socket.SHUT_RDWR)
                self._ending = self._clean_up()
                self._line.close()

    def _lost(self, ending: str | None) -> WorkerLost:
        return WorkerLost(f"The worker {ending}.\n{self._output.text()}".rstrip())
