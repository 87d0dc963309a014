"""The worker's end of the line to the orchestrator."""

import os
import socket

from flopsmith.worker.process import linux
from flopsmith.worker.wire import Channel


def connect() -> Channel:
    """Call once. The line arrives as stdin and is moved away, out of reach of stray code."""
    connection = socket.socket(fileno=os.dup(0))
    linux.silence(0)
    return Channel(connection)
