"""Libraries put their own code around Triton's autotuner, and the tuner sees through it."""

from pathlib import Path

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.tuner.tune import read_space, tune

pytestmark = pytest.mark.slow

OPS = Path(__file__).parent / "shapes" / "wrapped_autotuner" / "ops.py"
PATCH = "triton.runtime.autotuner.Autotuner.run = locked"
SUBCLASS = """
class Tuner(triton.runtime.autotuner.Autotuner):
    def run(self, *a, **k):
        return super().run(*a, **k)

def libtuner(configs, key):
    return lambda fn: Tuner(fn, fn.arg_names, configs, key, None, None)
"""
OWN_LAUNCHER = """
class Entry:
    def __init__(self, fn):
        self.fn = fn

    def __getitem__(self, grid):
        return lambda *a, **k: self.fn.run(*a, grid=grid, warmup=False, **k)
"""


@pytest.fixture(scope="module")
def judge(judges_pool):
    task = read_task(f"{OPS}:f", None, [{"x_0": 16384}])
    with SandboxedJudge.of(task, judges_pool, "sm_90") as judge:
        yield judge


def test_a_file_that_patches_the_autotuner_is_tuned(judge):
    tuning = tune(judge, judge.task.start, "brief")
    assert tuning.summary.startswith("pinned one config")
    assert {1, 2, 4} <= {trial.config["num_warps"] for trial in tuning.trials if trial.time_us}


@pytest.mark.parametrize(
    ("library", "decorator"),
    [(SUBCLASS, "@libtuner"), (OWN_LAUNCHER, "@Entry\n@triton.autotune")],
    ids=["subclass", "launcher"],
)
def test_other_wrappers_are_seen_through(judge, library, decorator):
    source = judge.task.start.replace(PATCH, library).replace("@triton.autotune", decorator)
    space = read_space(judge, source)
    assert [knob.label for knob in space.knobs] == ["num_warps"]
    assert space.listed == [[(1,), (2,), (4,)]]
