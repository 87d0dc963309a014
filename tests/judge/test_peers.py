"""`torch.compile` as a peer, on the simulated GPU and on a real one."""

import math
from contextlib import contextmanager

import pytest

from flopsmith.agents.wording import describe_compiled
from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from tests.judge.test_benchmark import TASK, kernel
from tests.sandbox.strings import eventually
from tests.support.simulated import WORKERS, SimulatedGpu

pytestmark = pytest.mark.slow

WINNER = kernel(reads=1, launches=1)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(WORKERS))
        for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(folder))
        with Pool(SimulatedGpu(folder)) as workers:
            yield workers


@pytest.fixture
def judge_with(pool, tmp_path):
    """`default` and `tuned` are the fates of those compiles."""

    @contextmanager
    def opened(seats, default="", tuned=""):
        pool.sandbox.seats = seats
        (pool.sandbox.folder / "default").write_text(default)
        (pool.sandbox.folder / "tuned").write_text(tuned)
        (tmp_path / "task.py").write_text(TASK % "x * 2")
        (tmp_path / "kernel.py").write_text(kernel(reads=2, launches=2))
        with SandboxedJudge.of(read_task(tmp_path), pool) as judge:
            assert judge.setup.has_reference
            yield judge

    return opened


def test_it_compiles_beside_the_verdicts_and_is_kept_for_the_winner(judge_with, pool):
    with judge_with(seats=2, tuned="hangs") as judge:
        judge.start_peers(timed=True)
        assert judge.check(WINNER, thorough=False).speed.over_compiled is None
        assert any(eventually(judge.compiled_so_far) for _ in range(6))
        told = describe_compiled(judge.compiled_so_far())
        verdict = judge.check_against_peers(WINNER, 0, print)
        assert pool.workers_in_use == 1
    assert "torch.compile (default)" in told
    assert "triton_fused_0 3" in told
    speed = verdict.speed
    assert (verdict.beats_start, speed.compiled_with) == (True, "default")
    assert speed.over_compiled.speedup == pytest.approx(speed.compiled_us / speed.time_us, rel=0.05)
    assert "(max-autotune) was not timed" in verdict.unchecked[-1]
    assert "--torch-compile full" in verdict.unchecked[-1]


def test_with_no_room_it_compiles_at_the_end_and_a_failure_costs_one_setting(judge_with, pool):
    with judge_with(seats=1, default="fails") as judge:
        judge.start_peers(timed=True)
        assert pool.workers_in_use == 1
        verdict = judge.check_against_peers(WINNER, math.inf, print)
    assert (verdict.beats_start, verdict.speed.compiled_with) == (True, "max-autotune")
    assert "Inductor gave up" in verdict.unchecked[-1]


def test_the_default_can_be_compiled_alone(judge_with):
    with judge_with(seats=1, tuned="fails") as judge:
        verdict = judge.check_against_peers(WINNER, math.inf, print, tuned=False)
    assert verdict.speed.compiled_with == "default"
    assert "compiled_peer" not in verdict.codes


def test_a_compile_that_finds_the_gpu_full_is_made_again(judge_with):
    with judge_with(seats=1, default="lacks memory once", tuned="fails") as judge:
        assert judge.check_against_peers(WINNER, math.inf, print).speed.compiled_with == "default"


def test_a_peer_that_dies_in_the_benchmark_does_not_cost_the_winner(judge_with):
    with judge_with(seats=1, default="dies", tuned="fails") as judge:
        verdict = judge.check_against_peers(WINNER, math.inf, print)
    assert (verdict.beats_start, verdict.speed.over_compiled) == (True, None)
    assert "torch.compile was not timed, and may be faster" in verdict.warnings[-1]


@pytest.mark.gpu
def test_it_is_timed_in_the_same_benchmark(judge_of):
    judge = judge_of("softmax")
    speed = judge.check_against_peers(judge.task.start, math.inf, print).speed
    assert speed.over_compiled.speedup == pytest.approx(speed.compiled_us / speed.time_us, rel=0.1)
