import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from flopsmith.sandbox.choose import choose_sandbox
from tests.sandbox.strings import CHECKOUT, PUPPET_ENVIRONMENT, Puppet, eventually, processes_with


@pytest.fixture(autouse=True)
def _puppet_is_importable(monkeypatch):
    for name, value in PUPPET_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def local():
    return choose_sandbox("local")


@pytest.fixture
def sealed(local):
    if local.isolation.gaps:
        pytest.skip("needs namespaces and Landlock with signal scoping")
    return local


@pytest.fixture
def puppet(local):
    with Puppet(local) as puppet:
        yield puppet


@pytest.fixture
def marker():
    return uuid.uuid4().hex


@pytest.fixture
def folder():
    """Short enough for a socket's path."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def start_busy_orchestrator(marker):
    started = []

    def start(kind):
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.sandbox.busy", kind, marker],
            cwd=CHECKOUT,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        scratch = process.stdout.readline().strip()
        assert scratch
        assert eventually(lambda: processes_with(f": {marker}"))
        return process, Path(scratch)

    yield start
    for process in started:
        process.kill()
        process.communicate()
