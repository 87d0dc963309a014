"""A command imports torch once: whatever it does, it starts one worker."""

from types import SimpleNamespace

import pytest

from flopsmith.graph.judges import Judges
from tests.support.machine import CASES, sandbox_kind

pytestmark = pytest.mark.slow

_EXAMPLE = """\
import torch
from ops import run

run(torch.randn(3000, device="cuda"))
"""
_FUNCTION = ("--task", "ops.py:run", "--example", "example.py")


class CountingJudges(Judges):
    workers = 0

    def pool(self, settings):
        pool = super().pool(settings)
        if not isinstance(sandbox := pool.sandbox, SimpleNamespace):

            def start(*arguments):
                self.workers += 1
                return sandbox.start(*arguments)

            others = {name: getattr(sandbox, name) for name in ("isolation", "places", "avoid")}
            pool.sandbox = SimpleNamespace(start=start, **others)
        return pool


@pytest.fixture
def counted(toy, tmp_path):
    """Runs a command with the real judge, and gives how it ended and its number of workers."""
    (tmp_path / "ops.py").write_text((CASES / "relu/kernel.py").read_text())
    (tmp_path / "example.py").write_text(_EXAMPLE)

    def run(*words):
        judges = CountingJudges()
        ended = toy.flopsmith(*words, "--sandbox", sandbox_kind(), "--json", judges=judges)
        return ended, judges.workers

    return run


def test_run_records_an_example_judges_and_confirms_in_one_worker(toy, counted):
    shape = ["--shape", f"x_0={2**24}", "--target", "gfx942"]
    start = (CASES / "relu/kernel.py").read_text()
    (toy.task.parent / "ops.py").write_text(start.replace("1024", "32"))
    model = toy.serve([f"```python\n{start}```"])
    ended, workers = counted("run", *_FUNCTION, *shape, *model, "--rounds", 1, "--no-tune")
    assert (ended.result["best"]["attempt"], workers) == (1, 1)
    assert "again, in a fresh process" in ended.stderr


def test_check_has_one_worker(counted):
    ended, workers = counted("check", *_FUNCTION)
    assert (ended.result["correct"], workers) == (True, 1)


def test_translate_has_one_worker(counted):
    ended, workers = counted("translate", *_FUNCTION, "--model", "manual", "--target", "sm_90")
    if ended.status == 4 and "nvcc" in ended.stderr:
        pytest.skip("needs nvcc, which .ci/compilers installs")
    assert (ended.status, workers) == (3, 1)


def test_bench_has_one_worker_for_all_tasks_and_their_peers(counted):
    tasks = ["--task", CASES / "relu", "--task", "swiglu", "--target", "gfx942"]
    ended, workers = counted("bench", *tasks, "--model", "builtin", "--no-tune", "--jobs", 1)
    assert [bool(row["speed"]) for row in ended.result["rows"]] == [True, True]
    assert workers == 1
