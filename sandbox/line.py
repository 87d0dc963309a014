"""The orchestrator's end of the line to a worker, wherever that runs."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from flopsmith.sandbox.card_lock import CardLock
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
        self._is_cut = threading.Event()
        self._card = CardLock(cancelled=self._is_cut)

    def ask(self, request: Message, timeout: float) -> Message:
        with self._asking:
            try:
                return self._converse(request, timeout)
            except TimeoutError:
                self.stop()
                raise self._lost(f"gave no answer in {timeout:g} s") from None
            except ChannelClosed:
                self.stop()
                raise self._lost(self._ending) from None
            except BaseException:
                self.stop()  # Its late reply would be taken for that of the next request.
                raise
            finally:
                self._card.release()  # Only now: a worker that is lost may have left a kernel on.

    def stop(self) -> None:
        with self._stopping:
            if self._ending is None:
                self._is_cut.set()
                with suppress(OSError):  # Unlike closing, this wakes a thread that is asking.
                    self._line.shutdown(socket.SHUT_RDWR)
                self._ending = self._clean_up()
                self._line.close()

    def _converse(self, request: Message, seconds_left: float) -> Message:
        """Before it replies, a worker may ask for turns on its GPU: see `worker.process.turn`."""
        message = request
        while True:
            began = time.monotonic()
            self._channel.send(message, seconds_left)
            reply = self._channel.receive(seconds_left)
            if "turn" not in reply:
                return reply
            seconds_left -= time.monotonic() - began
            if seconds_left <= 0:
                raise TimeoutError
            self._card.change(str(reply.get("card")), str(reply["turn"]))
            message = {}

    def _lost(self, ending: str | None) -> WorkerLost:
        return WorkerLost(f"The worker {ending}.\n{self._output.text()}".rstrip())
