import contextlib
import os
import socket

import pytest

from flopsmith.agents.access import chat
from flopsmith.agents.models import open_model
from tests.support.model_server import ModelServer
from tests.support.toy_runs import toy

__all__ = ["toy"]


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, no_waits):
    """A client that strays to a provider's own address fails the test, and sends nothing."""
    resolve, strays = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise socket.gaierror(f"{host} is no loopback address")
        return resolve(host, *arguments, **options)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert strays == []


@pytest.fixture
def waits(monkeypatch):
    """The pauses between retries, which are recorded instead of slept."""
    seconds = []
    monkeypatch.setattr(chat, "sleep", seconds.append)
    return seconds


@pytest.fixture
def serve(waits):
    """Starts a scripted server, and gives it with a model that talks to it."""
    with contextlib.ExitStack() as stack:

        def start(*replies):
            server = stack.enter_context(
                ModelServer(replies[0] if callable(replies[0]) else replies)
            )
            return server, open_model("scripted", server.url)

        yield start
