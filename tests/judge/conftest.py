from pathlib import Path

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.sandbox.choose import choose_sandbox
from tests.support.machine import CASES, sandbox_kind

_OWN_TASKS = Path(__file__).parent / "tasks"


@pytest.fixture(scope="module")
def judge_of():
    """Keeps the last judge open, since starting one takes longer than a verdict."""
    sandbox, current = choose_sandbox(sandbox_kind()), {}

    def judge(task, timeout=120):
        if (task, timeout) not in current:
            while current:
                current.popitem()[1].close()
            folder = CASES / task if (CASES / task).is_dir() else _OWN_TASKS / task
            current[task, timeout] = SandboxedJudge.alone(
                read_task(folder), sandbox, timeout=timeout
            )
        return current[task, timeout]

    yield judge
    for each in current.values():
        each.close()
