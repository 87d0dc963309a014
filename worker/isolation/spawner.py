"""Makes runners: forks of a parent that has imported torch but has never seen a secret."""

import gc
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from flopsmith.protocol.channel import Channel
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.worker.isolation import linux
from flopsmith.worker.isolation.child import Child
from flopsmith.worker.isolation.confinement import Confinement
from flopsmith.worker.isolation.meter import Meter
from flopsmith.worker.isolation.supervisor import Supervisor

Serve = Callable[[Channel, int], None]

_MAX_PATH_BYTES = 4096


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

    def spawn(self, folder: Path) -> Child:
        """Start a runner that can write only in `folder`. Returns at once, on any thread."""
        folder.mkdir(parents=True, exist_ok=True)
        arena = linux.memory_file_that_only_grows(b"arena")
        to_runner, runner_end = socket.socketpair()
        to_supervisor, supervisor_end = socket.socketpair()
        child = Child(Channel(to_runner), arena, Channel(to_supervisor))
        try:
            with runner_end, supervisor_end:
                descriptors = [runner_end.fileno(), arena, supervisor_end.fileno()]
                socket.send_fds(self._requests, [bytes(folder.resolve())], descriptors)
        except OSError as error:
            child.stop()
            raise EnvironmentFault(
                f"The process that starts runners is gone ({error}). "
                "Check that the machine has free memory, then try again."
            ) from error
        return child


class _PristineParent:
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
        meter = Meter(folder, self._confinement.memory_limit)
        supervisor = Supervisor(partial(self._become_runner, folder, channel, arena), meter)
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
        """Without Landlock a runner can stop or kill its keeper. That must not set it free."""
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
