from pathlib import Path

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.tuner.tune import tune

RELU = Path(__file__).parents[1] / "cases" / "relu"


def test_a_small_block_grows_together_with_its_grid():
    task = read_task(RELU)
    slow = task.start.replace("1024", "64")
    with SandboxedJudge.alone(task, choose_sandbox("local")) as judge:
        tuning = tune(judge, slow, "brief")
        assert judge.check(tuning.source, best=slow).beats_best
        [launch] = judge.dry_run(tuning.source).launches
    assert launch.constants["BLOCK"] > 64
    assert launch.grid[0] * launch.constants["BLOCK"] == 4096 * 8192


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_digest_follows_the_program_and_not_its_text(target):
    task = read_task(RELU)
    idle = "# Moved down.\n" + task.start.replace("BLOCK=1024", "BLOCK=1024, num_stages=5")
    other = task.start.replace("BLOCK=1024", "BLOCK=2048")
    with SandboxedJudge.alone(task, choose_sandbox("local"), target) as judge:
        assert judge.setup.card.target == target
        dry_runs = judge.dry_run_variants([task.start, idle, other])
    first, second, third = (dry_run.launches[0].digest for dry_run in dry_runs)
    assert first == second != third
