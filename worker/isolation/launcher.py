"""Starts a worker, and stays to clean up when it or the orchestrator ends.

It runs in the worker's Python, with the channel as its stdin. Given a `LaunchPlan`, it isolates the
worker itself. Given `--in-container MODULE`, it is process 1 of a container, which ends with it.
"""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from flopsmith.protocol.codec import decode
from flopsmith.protocol.sandbox import LaunchPlan, Namespaces
from flopsmith.worker.isolation import confinement, linux, namespaces
from flopsmith.worker.isolation.bytecode import ensure_bytecode
from flopsmith.worker.isolation.sitecustomize import BYTECODE_VARIABLE

_ORPHAN_CHECK_MS = 1000
_LAST_WORDS_SECONDS = 1.0


def _launch(plan: LaunchPlan) -> int:
    orchestrator = os.getppid()
    linux.adopt_orphans()
    events = select.poll()
    events.register(child_events := linux.watch_children(), select.POLLIN)
    events.register(0, select.POLLRDHUP)
    try:
        first = linux.fork(partial(_isolate, plan))
        linux.set_dumpable(False)
        # The channel alone is not enough: a fork of the orchestrator could hold it open.
        while 0 not in dict(events.poll(_ORPHAN_CHECK_MS)) and os.getppid() == orchestrator:
            with suppress(BlockingIOError):
                os.read(child_events, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == first:
                    return linux.exit_code(ended[1])
        return 0
    finally:
        linux.Descendants().kill()
        linux.remove_tree(Path(plan.tree))


def _isolate(plan: LaunchPlan) -> int:
    linux.die_with_parent()
    _make_nvidia_devices()
    hidden, personal = [*map(Path, plan.hidden)], [*map(Path, plan.personal)]
    readable = confinement.readable_paths(hidden, personal)
    readable += filter(Path.exists, map(Path, plan.readable))
    if mirror := ensure_bytecode(Path(plan.bytecode)):
        os.environ[BYTECODE_VARIABLE] = str(mirror)
        readable.append(mirror)
    os.environ[confinement.READABLE_VARIABLE] = json.dumps([*map(str, readable)])
    if plan.namespaces:
        namespaces.unshare(plan.namespaces)
    linux.set_dumpable(False)
    if plan.namespaces == Namespaces.PROCESSES:
        return linux.wait_for(linux.fork(partial(_confine, plan, readable)))
    return _confine(plan, readable)


def _confine(plan: LaunchPlan, readable: Sequence[Path]) -> int:
    # In a process namespace this is process 1, whose end is the end of all the others.
    linux.die_with_parent()
    scratch = Path(plan.tree, "scratch")
    owned = [scratch]
    if plan.namespaces >= Namespaces.FILES:
        own_proc = plan.namespaces == Namespaces.PROCESSES
        namespaces.change_root(Path(plan.tree, "root"), readable, scratch, own_proc=own_proc)
        owned.append(Path("/dev/shm"))
    os.chdir(scratch)
    if confinement.UNCONFINED_VARIABLE not in os.environ:
        linux.drop_privileges()

    def become_worker() -> None:
        linux.die_with_parent()
        if plan.landlock:
            # Where it is safe, so that each runner can offer itself to the OOM killer.
            write_proc = not confinement.can_change_kernel_settings()
            confinement.restrict_files(readable, own=owned, write_proc=write_proc)
        os.execv(sys.executable, [sys.executable, "-m", plan.module])

    return linux.wait_for(linux.fork(become_worker))


def _make_nvidia_devices() -> None:
    # After a boot, CUDA's first user makes this node through a setuid helper. A worker cannot.
    is_missing = Path("/proc/driver/nvidia").exists() and not Path("/dev/nvidia-uvm").exists()
    if is_missing and (helper := shutil.which("nvidia-modprobe")):
        command = [helper, "-u", "-c=0"]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def _relay(module: str) -> int:
    """Joins the worker's channel to stdin and stdout, and exits when stdin ends."""
    linux.set_dumpable(False)
    ours, theirs = socket.socketpair()
    with theirs:
        worker = subprocess.Popen([sys.executable, "-m", module], stdin=theirs.fileno(), stdout=2)
    threading.Thread(target=_pass_requests, args=(ours,), daemon=True).start()
    replies = threading.Thread(target=_pass_replies, args=(ours,), daemon=True)
    replies.start()
    code = linux.wait_for(worker.pid)
    replies.join(_LAST_WORDS_SECONDS)
    print(f"The worker's exit status was {code}.", file=sys.stderr)
    return code


def _pass_requests(connection: socket.socket) -> None:
    while chunk := os.read(0, 65536):
        with suppress(OSError):
            connection.sendall(chunk)
    os._exit(0)


def _pass_replies(connection: socket.socket) -> None:
    with suppress(OSError):
        while chunk := connection.recv(65536):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    if sys.argv[1] == "--in-container":
        os._exit(_relay(sys.argv[2]))
    sys.exit(_launch(decode(LaunchPlan, json.loads(sys.argv[1]))))
