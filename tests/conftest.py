import gc
import os
import tempfile

import pytest

from flopsmith.agents.access.providers import KEY_VARIABLES
from tests.support.machine import has_gpu

_PERSONAL = ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "DEEPSEEK_", "AZURE_OPENAI_", *KEY_VARIABLES)
_PERSONAL += ("FLOPSMITH_MODEL", "LANGSMITH_", "LANGCHAIN_")


def pytest_configure(config):
    # No test may spend the developer's money, or write to their traces.
    for name in [name for name in os.environ if name.startswith(_PERSONAL)]:
        del os.environ[name]
    # Nor leave receipts in their home directory.
    state = tempfile.TemporaryDirectory(prefix="state-of-tests-")
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that the tests have imported.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture
def no_waits(monkeypatch, tmp_path):
    """Spares a toy run the flushes to disk, and a local server the loading of all certificates."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture(scope="session")
def real_judges():
    """For all commands of a session, which then import torch once between them."""
    from flopsmith.graph.judges import Judges

    class Kept(Judges):
        def start_worker(self, settings):
            pass

        def close(self):
            pass

    yield (judges := Kept())
    Judges.close(judges)
