from concurrent.futures import ThreadPoolExecutor

import pytest

from flopsmith.judge import referees
from tests.scale.stand_ins import WORKERS, Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(WORKERS))
    monkeypatch.setenv("FLOPSMITH_SANDBOX_PATHS", str(WORKERS))
    monkeypatch.setenv("FLOPSMITH_LOCK_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(referees, "_PATIENCE_SECONDS", 0.05)
    return Machine(tmp_path)


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(16)
    yield executor
    executor.shutdown(wait=False)


@pytest.fixture
def open_referees(machine):
    opened = []

    def start(**facts):
        vars(machine).update(facts)
        opened.append(machine.referees())
        return opened[-1]

    yield start
    for one in opened:
        one.stop()
    for pool in machine.pools:
        pool.close()
