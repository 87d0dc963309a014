from concurrent.futures import ThreadPoolExecutor

import pytest

from flopsmith.judge import pool
from tests.scale.stand_ins import WORKERS, Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(WORKERS))
    monkeypatch.setenv("FLOPSMITH_SANDBOX_PATHS", str(WORKERS))
    monkeypatch.setenv("FLOPSMITH_LOCK_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.05)
    return Machine(tmp_path)


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(16)
    yield executor
    executor.shutdown(wait=False)


@pytest.fixture
def open_pool(machine):
    pools = []

    def start(**facts):
        vars(machine).update(facts)
        pools.append(machine.pool())
        return pools[-1]

    yield start
    for each in pools:
        each.stop()
