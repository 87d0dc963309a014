import contextlib

import pytest

from flopsmith.agents.access import chat
from flopsmith.agents.models import open_model
from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def _no_model_settings(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "FLOPSMITH_MODEL"):
        monkeypatch.delenv(name, raising=False)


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
