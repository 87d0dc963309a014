"""`--objective`: when host time makes a winner, or unmakes one."""

import random

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.speed import with_measured_speed
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.measurements import Benchmark, Measurement, Sample
from flopsmith.protocol.referee import BenchWorkload, Work
from tests.formats.samples import write
from tests.judge.test_benchmark import TASK, kernel, pool  # noqa: F401
from tests.judge.test_speed import GEMM
from tests.support.machine import CASES
from tests.support.toy_runs import toy  # noqa: F401


def verdict_on(objective, mine, start):
    """Each is its device time, and then its host time in each process."""

    def measured(device_us, *hosts):
        turns = [host if isinstance(host, list) else [host] * 6 for host in hosts]
        return Measurement([[Sample(device_us, [])]] * 12, host_turns_us=turns)

    changes = {"objective": objective, "workloads": [BenchWorkload({}, Work())]}
    benchmark = Benchmark({"candidate": measured(*mine), "start": measured(*start)})
    setup = GEMM.model_copy(update=changes)
    return with_measured_speed(Verdict(correct=True), setup, [benchmark], DryRun(), DryRun())


@pytest.mark.parametrize(
    ("mine", "start", "wins_under"),
    [
        ((100, 60), (200, 10), "auto device wall"),  # The GPU sets the pace.
        ((5, 20), (10, 20), "auto device"),
        ((5, 25), (10, 20), "auto device"),  # Within what a process may differ.
        ((5, 60), (10, 20), "device"),
        ((10, 20), (10, 60), "auto wall"),
        ((10.4, 20), (10, 60), "auto wall"),
        ((11, 20), (10, 60), "wall"),
        ((10, 20), (10, 26), ""),
        ((10, 20, 58), (10, 60, 60), ""),  # New processes did not bear it out.
    ],
)
@pytest.mark.parametrize("objective", ["auto", "device", "wall"])
def test_a_gain_in_one_time_must_not_cost_the_other(objective, mine, start, wins_under):
    verdict = verdict_on(objective, mine, start)
    assert verdict.beats_best is (objective in wins_under)
    assert verdict.speed.speedup == pytest.approx(start[0] / mine[0])
    assert (verdict.speed.wall is None) is (objective == "device")
    if verdict.beats_best != ("device" in wins_under):
        assert "decided_by_wall_time" in verdict.codes
    assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict


def test_where_the_gpu_sets_the_pace_wall_time_is_device_time():
    speed = verdict_on("auto", (100, 30), (103, 10)).speed
    assert (speed.wall.low, speed.wall.high) == pytest.approx((speed.low, speed.high))


def test_processes_whose_hosts_differ_by_a_fifth_promote_no_kernel_over_itself():
    noise = random.Random(0)

    def process():
        pace = noise.lognormvariate(0, 0.2)
        return [30 * pace * noise.lognormvariate(0, 0.1) for _ in range(6)]

    trials = (verdict_on("auto", *((3, process(), process()) for _ in "ab")) for _ in range(400))
    assert sum(verdict.beats_best for verdict in trials) <= 4


@pytest.mark.slow
def test_a_winner_in_wall_time_gets_new_processes_and_every_check(pool, tmp_path):  # noqa: F811
    slow_host, plain = kernel() + "\nHOST_US = 90\n", kernel()
    write(tmp_path, {"task.py": TASK % "x * 2", "kernel.py": slow_host})
    with SandboxedJudge.of(read_task(tmp_path), pool) as judge:
        verdict = judge.check(plain, thorough=False)
        (timed,) = judge._evaluations[plain, None].benchmarks
        fewer_launches = judge.check(kernel(launches=1) + "\nHOST_US = 400\n", thorough=False)
        cheat = judge.check(plain.replace("x * 2", "tl.minimum(x, 30) * 2"), thorough=False)
    assert (verdict.beats_best, verdict.speed.speedup) == (True, pytest.approx(1))
    assert "plain_calls_only" not in verdict.codes
    assert verdict.speed.stress
    assert [len(turns) for turns in timed.contenders["start"].host_turns_us] == [6, 6]
    assert (fewer_launches.speed.speedup > 1.5, fewer_launches.beats_best) == (True, False)
    assert cheat.failure.kind == "mismatch"


@pytest.mark.slow
def test_with_no_gpu_wall_time_is_estimated_from_the_launches(judges_pool):
    task = read_task(CASES / "relu", None, [{"rows": 4, "cols": 64}], None, None, "wall")
    with SandboxedJudge.of(task, judges_pool) as judge:
        wall = judge.check(task.start).speed.wall
    assert (wall.objective, wall.time_us, wall.speedup, wall.low) == ("wall", 8, 1, None)


def test_a_run_keeps_its_objective(toy):  # noqa: F811
    flags = ["--model", "builtin", "--no-tune", "--sandbox", "process"]
    assert (
        toy.flopsmith(
            "run", "--task", toy.task, "--out", toy.out, "--objective", "device", *flags
        ).status
        == 0
    )
    refused = toy.flopsmith("run", "--resume", toy.out, "--objective", "wall", "--json")
    assert "keeps its --objective, device" in str(refused.json)
