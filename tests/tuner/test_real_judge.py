import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.tuner.tune import tune
from tests.support.machine import CASES

pytestmark = pytest.mark.slow

RELU = CASES / "relu"


@pytest.fixture(scope="module")
def pool():
    with Pool(choose_sandbox("local")) as pool:
        yield pool


def test_a_small_block_grows_together_with_its_grid(pool):
    task = read_task(RELU)
    slow = task.start.replace("1024", "64")
    with SandboxedJudge.of(task, pool) as judge:
        tuning = tune(judge, slow, "brief")
        assert judge.check(tuning.source, best=slow).beats_best
        [launch] = judge.dry_run(tuning.source).launches
    assert launch.constants["BLOCK"] > 64
    assert launch.grid[0] * launch.constants["BLOCK"] == 4096 * 8192


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_digest_follows_the_program_and_not_its_text(pool, target):
    task = read_task(RELU)
    idle = "# Moved down.\n" + task.start.replace("BLOCK=1024", "BLOCK=1024, num_stages=5")
    other = task.start.replace("BLOCK=1024", "BLOCK=2048")
    with SandboxedJudge.of(task, pool, target) as judge:
        assert judge.setup.card.target == target
        dry_runs = judge.dry_run_variants([task.start, idle, other])
    first, second, third = (dry_run.launches[0].digest for dry_run in dry_runs)
    assert first == second != third
