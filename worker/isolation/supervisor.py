"""The parent of one runner. It enforces the limits and carries out the referee's orders."""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from flopsmith.protocol.channel import Channel, ChannelClosed
from flopsmith.protocol.codec import Message
from flopsmith.worker.isolation import limits, linux
from flopsmith.worker.isolation.linux import Tail
from flopsmith.worker.isolation.meter import Meter

_POLL_SECONDS = 0.05
_FREEZE_SECONDS = 0.05
# A dying process closes its channel first, and may then spend a while releasing a GPU.
_DYING_SECONDS = 3.0


class Supervisor:
    def __init__(self, run: Callable[[], None], meter: Meter) -> None:
        """Start a runner that calls `run`."""
        linux.adopt_orphans()
        self._meter = meter
        self._descendants = linux.Descendants()
        self._frozen: set[int] = set()
        self._tail = Tail()
        self._cause: str | None = None
        self._child_events = linux.watch_children()
        # The writing end stays open here, so that the pipe is never at its end and always ready.
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)

        def run_into_pipe() -> None:
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            run()

        self._runner = linux.fork(run_into_pipe)

    def serve(self, referee: Channel) -> None:
        """Watch and answer until the referee says stop, or is gone."""
        sources = select.poll()
        for source in (referee.fileno(), self._output, self._child_events):
            sources.register(source, select.POLLIN)
        next_check = time.monotonic() + _POLL_SECONDS
        try:
            while True:
                wait_ms = None if self._cause else max(next_check - time.monotonic(), 0) * 1000
                ready = dict(sources.poll(wait_ms))
                self._catch_up()
                if referee.fileno() in ready:
                    order = referee.receive()["order"]
                    referee.send(self._obey(order))
                    if order == "stop":
                        return
                if not self._cause and time.monotonic() >= next_check:
                    if breach := self._meter.breach(self._descendants.pids()):
                        self._end(breach)
                    next_check = time.monotonic() + _POLL_SECONDS
        except ChannelClosed:
            return
        finally:
            self._end("was stopped")

    def _obey(self, order: str) -> Message:
        match order:
            case "freeze":
                self._freeze()
                return {}
            case "thaw":
                linux.send(signal.SIGCONT, self._frozen)
                self._frozen.clear()
                return {}
            case "explain":
                deadline = time.monotonic() + _DYING_SECONDS
                while not self._cause and time.monotonic() < deadline:
                    time.sleep(0.002)
                    self._catch_up()
                self._end("broke off its connection to the judge")
            case "stop":
                self._end("was stopped")
        self._read_output()
        return {"output": self._tail.text(), "cause": self._cause}

    def _freeze(self) -> None:
        while running := self._descendants.pids() - self._frozen:
            linux.send(signal.SIGSTOP, running)
            self._frozen |= running
            if len(self._frozen) > limits.MAX_PROCESSES:
                self._end(f"started more than {limits.MAX_PROCESSES} processes")
                return
        deadline = time.monotonic() + _FREEZE_SECONDS
        halted = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        while not self._cause and time.monotonic() < deadline:
            if os.waitid(os.P_PID, self._runner, halted):
                return
            time.sleep(0.00005)

    def _catch_up(self) -> None:
        self._read_output()
        if self._tail.total_bytes > limits.MAX_OUTPUT_BYTES:
            self._end(f"printed more than {limits.MAX_OUTPUT_BYTES // limits.MB} MB")
        with suppress(BlockingIOError, ChildProcessError):
            os.read(self._child_events, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._runner:
                    self._end(_describe(os.waitstatus_to_exitcode(ended[1])))

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            self._tail.add(os.read(self._output, limits.MB))

    def _end(self, cause: str) -> None:
        if self._cause:
            return
        self._cause = cause
        with suppress(ProcessLookupError):  # One blow for the group, which no fork can outrun.
            os.killpg(self._runner, signal.SIGKILL)
        self._descendants.kill()
        self._frozen.clear()


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed with SIGKILL, as happens when the machine runs out of memory"
    names = {number.value: number.name for number in signal.Signals}
    return f"crashed with {names.get(-code, f'signal {-code}')}"
