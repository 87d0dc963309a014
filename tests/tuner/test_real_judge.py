from pathlib import Path

from flopsmith.agents.tuner.tune import tune
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.sources import read_task
from flopsmith.sandbox.choose import choose_sandbox

RELU = Path(__file__).parents[1] / "cases" / "relu"


def test_a_small_block_grows_together_with_its_grid():
    task = read_task(RELU)
    slow = task.start.replace("1024", "64")
    with SandboxedJudge(task, choose_sandbox("local")) as judge:
        tuning = tune(judge, slow, "brief")
        assert judge.check(tuning.source, best=slow).beats_best
        [launch] = judge.survey(tuning.source).launches
    assert launch.constants["BLOCK"] > 64
    assert launch.grid[0] * launch.constants["BLOCK"] == 4096 * 8192
