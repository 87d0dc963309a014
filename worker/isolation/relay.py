"""Process 1 of a container: it starts the worker and joins its channel to stdin and stdout.

It exits when stdin ends. The container ends with it, however the orchestrator went away.
"""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from flopsmith.worker.isolation import linux

_LAST_WORDS_SECONDS = 1.0


def _relay(module: str) -> int:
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
    os._exit(_relay(sys.argv[1]))
