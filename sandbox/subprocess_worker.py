"""A child process with a line as its stdin."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from flopsmith.sandbox.line import LineWorker
from flopsmith.worker.process.tail import Tail

_CLEAN_UP_SECONDS = 30.0


def start_subprocess_worker(
    command: Sequence[str],
    folder: Path,
    environment: dict[str, str],
    afterwards: Callable[[], None] = lambda: None,
) -> LineWorker:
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

    return LineWorker(ours, output, clean_up)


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
