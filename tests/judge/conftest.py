from pathlib import Path

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.sandbox.choose import choose_sandbox
from tests.support.machine import CASES, sandbox_kind

_OWN_TASKS = Path(__file__).parent / "tasks"


@pytest.fixture(scope="session")
def judges_pool():
    with Pool(choose_sandbox(sandbox_kind())) as pool:
        yield pool


@pytest.fixture(scope="module")
def judge_of(judges_pool):
    """Keeps the last judge open, since opening a task takes as long as a verdict."""
    current = {}

    def judge(task, timeout=120, target=None):
        if (key := (task, timeout, target)) not in current:
            while current:
                current.popitem()[1].close()
            folders = (folder / task for folder in (CASES, _OWN_TASKS) if (folder / task).is_dir())
            current[key] = SandboxedJudge.of(
                read_task(next(folders, task)), judges_pool, target, timeout
            )
        return current[key]

    yield judge
    for opened in current.values():
        opened.close()
