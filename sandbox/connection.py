"""The orchestrator's end of the channel to a worker, wherever that runs."""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from flopsmith.protocol.channel import Channel, ChannelClosed
from flopsmith.protocol.codec import TAG, Json, Malformed, decode
from flopsmith.protocol.machine import LeaseReply, LeaseRequest
from flopsmith.sandbox.gpu_lock import GpuLock
from flopsmith.sandbox.interface import WorkerLost
from flopsmith.worker.isolation.linux import Tail

_SILENT_SECONDS = 1.5
_CLEAN_UP_SECONDS = 30.0


class ChannelWorker:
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
        self._lock = GpuLock(cancelled=self._is_cut)

    def ask(self, request: Json, timeout: float) -> Json:
        with self._asking:
            try:
                return self._converse(request, timeout)
            except TimeoutError:
                self.stop()
                raise self._lost(f"gave no answer in {timeout:g} s") from None
            except (ChannelClosed, Malformed):
                self.stop()
                raise self._lost(self._ending) from None
            except BaseException:
                self.stop()  # Its late reply would be taken for that of the next request.
                raise
            finally:
                self._lock.release()  # Only now: a worker that is lost may have left a kernel on.

    def stop(self) -> None:
        with self._stopping:
            if self._ending is None:
                self._is_cut.set()
                with suppress(OSError):  # Unlike closing, this wakes a thread that is asking.
                    self._line.shutdown(socket.SHUT_RDWR)
                self._ending = self._clean_up()
                self._line.close()

    def _converse(self, request: Json, seconds_left: float) -> Json:
        """Before it replies, a worker may ask for leases on its GPU. Waiting for one is free."""
        message: object = request
        while True:
            deadline = time.monotonic() + seconds_left
            self._channel.send(message, seconds_left)
            while not self._channel.has_message(min(_SILENT_SECONDS, seconds_left)):
                if time.monotonic() > deadline:
                    raise TimeoutError
                # A worker that does not check in is busy with the host, as in an import.
                self._lock.release_if_awaited()
            reply = self._channel.receive(max(deadline - time.monotonic(), 1))
            if reply.get(TAG) != LeaseRequest.__name__:
                return reply
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            message = LeaseReply(self._lock.grant(decode(LeaseRequest, reply)))

    def _lost(self, ending: str | None) -> WorkerLost:
        return WorkerLost(f"The worker {ending}.\n{self._output.text()}".rstrip())


def start_subprocess_worker(
    command: Sequence[str],
    folder: Path,
    environment: dict[str, str],
    afterwards: Callable[[], None] = lambda: None,
) -> ChannelWorker:
    """The command must end by itself once the line is cut."""
    ours, theirs = socket.socketpair()
    reader, writer = os.pipe()
    with theirs, os.fdopen(writer, "wb") as printed:
        process = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=printed,
            stderr=printed,
            cwd=folder,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the orchestrator alone.
        )
    output = Tail()
    drain = threading.Thread(target=_drain, args=(reader, output), daemon=True)
    drain.start()

    def clean_up() -> str:
        drain.join(_CLEAN_UP_SECONDS)
        ending = _ending(process)
        afterwards()
        return ending

    return ChannelWorker(ours, output, clean_up)


def _drain(reader: int, output: Tail) -> None:
    while chunk := os.read(reader, 65536):
        output.add(chunk)
    os.close(reader)


def _ending(process: subprocess.Popen[bytes]) -> str:
    try:
        code = process.wait(1)
    except subprocess.TimeoutExpired:
        process.kill()
        code = process.wait()
    fatal = {number.value: number.name for number in signal.Signals}.get(max(-code, code - 128))
    if fatal:
        return f"was ended by {fatal}"
    return f"exited with status {code}" if code else "ended"
