"""Starts runners, each under a supervisor that enforces its limits and obeys the referee.

Both are forks of a parent that has imported torch but has never seen a secret.
"""

import gc
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from flopsmith.protocol.channel import Channel, ChannelClosed
from flopsmith.protocol.codec import decode
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.sandbox import RunnerStatus, Supervise
from flopsmith.worker.isolation import limits, linux, pausing
from flopsmith.worker.isolation.confinement import Confinement

_ANSWER_SECONDS = 30.0


Serve = Callable[[Channel, int], None]

_MAX_PATH_BYTES = 4096

_POLL_SECONDS = 0.05
_SLOWER_WHEN_FROZEN = 20
_FREEZE_SECONDS = 0.05
# A dying process closes its channel first, and may then spend a while releasing a GPU.
_DYING_SECONDS = 3.0


class RunnerProcess:
    """The referee's handle on one runner's process."""

    def __init__(self, channel: Channel, arena_fd: int, supervisor: Channel) -> None:
        self.channel = channel
        self.arena_fd = arena_fd
        """A memory file that both sides hold. Either can grow it; neither can shrink it."""
        self._supervisor = supervisor
        self._lock = threading.RLock()
        self._is_stopped = False
        self._status = RunnerStatus()

    def output(self) -> str:
        """The last 8 KB of its stdout and stderr. Still there after `stop`."""
        return self._order(Supervise("report")).output

    def freeze(self) -> None:
        """Suspends it and all that it started."""
        self._order(Supervise("freeze"))

    def pause(self) -> None:
        """Keeps it off the GPU until `thaw`. It is frozen, unless it is compiling."""
        self._order(Supervise("pause"))

    def thaw(self) -> None:
        """Lets it go on. There is no reply to wait for: the runner's own follows."""
        self._order(Supervise("thaw"))

    def cause_of_death(self) -> str:
        """Once the channel has closed: a phrase such as `crashed with SIGSEGV`."""
        return self._order(Supervise("explain")).cause or "lost the process that watched over it"

    def stop(self) -> None:
        """Kills it and all that it started, waits for that, and closes channel and arena."""
        with self._lock:
            if self._is_stopped:
                return
            self._is_stopped = True
            self._order(Supervise("stop"))
            self._supervisor.close()
            self.channel.close()
            os.close(self.arena_fd)

    def _order(self, request: Supervise) -> RunnerStatus:
        with self._lock:
            try:
                self._supervisor.send(request, _ANSWER_SECONDS)
                if request.order != "thaw":
                    status = request.read_reply(self._supervisor.receive(_ANSWER_SECONDS))
                    self._status = status or self._status
            except (ChannelClosed, TimeoutError):
                self._supervisor.close()  # The spawner kills whatever a lost supervisor leaves.
            return self._status


class Spawner:
    """Make one before the process touches a GPU or learns anything that a runner must not know."""

    def __init__(self, serve: Serve) -> None:
        """Each runner calls `serve(channel, arena_fd)`, then exits."""
        confinement = Confinement()
        linux.set_dumpable(False)
        if confinement.is_wanted:
            linux.drop_privileges()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            linux.fork(_PristineParent(theirs, serve, confinement).run)

    def spawn(self, folder: Path) -> RunnerProcess:
        """Starts a runner that can write only in `folder`. Returns at once, on any thread."""
        folder.mkdir(parents=True, exist_ok=True)
        arena = linux.memory_file_that_only_grows(b"arena")
        to_runner, runner_end = socket.socketpair()
        to_supervisor, supervisor_end = socket.socketpair()
        runner = RunnerProcess(Channel(to_runner), arena, Channel(to_supervisor))
        try:
            with runner_end, supervisor_end:
                descriptors = [runner_end.fileno(), arena, supervisor_end.fileno()]
                socket.send_fds(self._requests, [bytes(folder.resolve())], descriptors)
        except OSError as error:
            runner.stop()
            raise EnvironmentFault(
                f"The process that starts runners is gone ({error}). "
                "Check that the machine has free memory, then try again."
            ) from error
        return runner


class _PristineParent:
    """The process that forks a supervisor for each runner."""

    def __init__(self, requests: socket.socket, serve: Serve, confinement: Confinement) -> None:
        self._requests = requests
        self._serve = serve
        self._confinement = confinement
        self._supervisors: set[int] = set()

    def run(self) -> None:
        gc.freeze()  # A collection in a fork would copy every page that holds an object.
        linux.close_all_but(self._requests.fileno())
        linux.silence(0)
        linux.adopt_orphans()
        child_events = linux.watch_children()
        try:
            while True:
                ready, _, _ = select.select([self._requests.fileno(), child_events], [], [])
                if child_events in ready:
                    os.read(child_events, 4096)
                    self._reap()
                elif not self._start_supervisor():
                    return
        finally:
            linux.Descendants().kill()

    def _start_supervisor(self) -> bool:
        path, descriptors, _, _ = socket.recv_fds(self._requests, _MAX_PATH_BYTES, 3)
        if path:
            folder = Path(os.fsdecode(path))
            self._supervisors.add(linux.fork(partial(self._supervise, folder, *descriptors)))
        for descriptor in descriptors:
            os.close(descriptor)
        return bool(path)

    def _supervise(self, folder: Path, channel: int, arena: int, referee: int) -> None:
        linux.close_all_but(channel, arena, referee)
        meter = limits.Meter(folder, self._confinement.memory_limit)
        supervisor = _Supervisor(partial(self._become_runner, folder, channel, arena), meter)
        os.close(channel)
        os.close(arena)
        supervisor.serve(Channel(socket.socket(fileno=referee)))

    def _become_runner(self, folder: Path, channel: int, arena: int) -> None:
        linux.close_all_but(channel, arena)
        os.set_inheritable(channel, False)
        os.set_inheritable(arena, False)
        self._confinement.enter(folder)
        self._serve(Channel(socket.socket(fileno=channel)), arena)

    def _reap(self) -> None:
        # Without Landlock a runner can stop or kill its supervisor. That must not set it free.
        is_suspect = False
        with suppress(ChildProcessError):
            while (event := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = event
                if os.WIFSTOPPED(status):
                    linux.send(signal.SIGKILL, [pid])
                else:
                    is_suspect |= status != 0 or pid not in self._supervisors
                    self._supervisors.discard(pid)
        if is_suspect:
            others = linux.Descendants().pids() - self._supervisors
            linux.send(signal.SIGKILL, [p for p in others if linux.parent_of(p) == os.getpid()])


class _Supervisor:
    """The parent of one runner."""

    def __init__(self, run: Callable[[], None], meter: limits.Meter) -> None:
        """Starts a runner that calls `run`."""
        linux.adopt_orphans()
        self._meter = meter
        self._descendants = linux.Descendants()
        self._frozen: set[int] = set()
        self._tail = linux.Tail()
        self._cause: str | None = None
        self._child_events = linux.watch_children()
        # The writing end stays open here, so that the pipe is never at its end and always ready.
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)

        def run_into_pipe() -> None:
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            run()

        pausing.renew()
        self._runner = linux.fork(run_into_pipe)

    def serve(self, referee: Channel) -> None:
        """Watches and answers until the referee says stop, or is gone."""
        sources = select.poll()
        for source in (referee.fileno(), self._output, self._child_events):
            sources.register(source, select.POLLIN)
        due_in, then = _POLL_SECONDS, time.monotonic()
        try:
            while True:
                pace = _SLOWER_WHEN_FROZEN if self._frozen else 1
                ready = dict(sources.poll(None if self._cause else max(due_in, 0) * pace * 1000))
                due_in, then = due_in - ((now := time.monotonic()) - then) / pace, now
                self._catch_up()
                if referee.fileno() in ready:
                    request = decode(Supervise, referee.receive())
                    status = self._obey(request)
                    if request.order != "thaw":
                        referee.send(request.answer(status))
                    if request.order == "stop":
                        return
                if not self._cause and due_in <= 0:
                    if breach := self._meter.breach(self._descendants.pids()):
                        self._end(breach)
                    due_in, then = _POLL_SECONDS, time.monotonic()
        except ChannelClosed:
            return
        finally:
            self._end("was stopped")

    def _obey(self, request: Supervise) -> RunnerStatus | None:
        match request.order:
            case "freeze" | "pause":
                if request.order == "freeze" or not pausing.pause():
                    self._freeze()
                return None
            case "thaw":
                pausing.resume()
                linux.send(signal.SIGCONT, self._frozen)
                self._frozen.clear()
                return None
            case "explain":
                deadline = time.monotonic() + _DYING_SECONDS
                while not self._cause and time.monotonic() < deadline:
                    time.sleep(0.002)
                    self._catch_up()
                self._end("broke off its connection to the judge")
            case "stop":
                self._end("was stopped")
        self._read_output()
        return RunnerStatus(self._tail.text(), self._cause)

    def _freeze(self) -> None:
        while running := self._descendants.recent_pids() - self._frozen:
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
        """Reads what the runner has printed, and notices if it has ended."""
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
