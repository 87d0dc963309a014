from dataclasses import replace

import pytest

from flopsmith.agents.attempt import route_of
from flopsmith.judge.speed import with_estimated_speed, with_measured_speed
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.profiler.cards import card_for_target, datasheet_ceilings
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.launches import DryRun, Operator
from flopsmith.protocol.machine import Ceilings
from flopsmith.protocol.measurements import Benchmark, Measurement, Sample
from flopsmith.protocol.referee import BenchWorkload, Work
from flopsmith.tuner.tune import replaces

H100 = card_for_target("sm_90")
PRODUCT = Work(input_bytes=2**26, output_bytes=2**25, matrix_flops=2 * 4096**3, operators=["mm"])
GEMM = Setup(
    task="gemm",
    task_source="",
    start_source="",
    workloads=[BenchWorkload({}, PRODUCT)],
    signature="run(float16[4096, 4096], float16[4096, 4096])",
    card=H100,
    ceilings=datasheet_ceilings(H100),
    has_gpu=True,
    torch_version="2.11",
    triton_version="3.6",
)


def steady(times):
    return {name: Measurement([[Sample(us, [])]] * 12) for name, us in times.items()}


def verdict_on(host_us=10, setup=GEMM, mine=None, stress=(), **times):
    contenders = steady(times)
    contenders["candidate"] = replace(contenders["candidate"], host_turns_us=[[host_us]])
    benchmark = Benchmark(contenders, {data: steady(there) for data, there in dict(stress).items()})
    return with_measured_speed(
        Verdict(correct=True), setup, [benchmark], DryRun(), mine or DryRun()
    )


@pytest.mark.parametrize(
    ("mine", "start", "wins"), [(249, 1000, True), (251, 1000, False), (400, 2000, True)]
)
def test_a_winner_keeps_four_fifths_of_its_speedup_on_larger_data(mine, start, wins):
    stress = {
        "with heavy tails": {"candidate": 199, "start": 1000},
        "with `q` multiplied by 4": {"candidate": mine, "start": start},
    }
    verdict = verdict_on(candidate=200, start=1000, best=300, stress=stress)
    assert verdict.correct
    assert verdict.speed.stress.data == "with `q` multiplied by 4"
    assert verdict.beats_best is verdict.beats_start is replaces(verdict, "") is wins
    assert route_of(verdict) == ("good" if wins else "slow")
    assert any("`q` multiplied by 4 it takes 251" in text for text in verdict.warnings) is not wins


def test_a_time_under_the_datasheet_is_refused():
    assert verdict_on(candidate=140, start=1000, eager=180).correct
    failure = verdict_on(candidate=138, start=1000, eager=180).failure
    assert failure.code == "impossible_time"
    assert "138.9 us" in failure.message


def test_a_card_outside_the_table_is_held_to_what_was_measured_on_it():
    card = replace(H100, name="other", bytes_per_s=None, matrix_flops=None, vector_flops=None)
    ceilings = Ceilings(1e12, 2e14, 2e13, measured=True)
    setup = GEMM.model_copy(update={"card": card, "ceilings": ceilings})
    assert verdict_on(setup=setup, candidate=173, start=1000).correct
    assert verdict_on(setup=setup, candidate=171, start=1000).failure.code == "impossible_time"


def doing(share, **more):
    flops = int(share * GEMM.work.matrix_flops)
    product = Operator(
        name="mm", line=1, shape=0, repeats=1, reads={}, writes={}, matrix_flops=flops
    )
    return DryRun(operators=[product], **more)


@pytest.mark.parametrize(
    ("start_is_pytorch", "mine", "time_us", "passes"),
    [
        (True, doing(0.5), 70, True),
        (True, doing(0.5), 69, False),
        (True, doing(0), 21, True),
        (True, doing(0), 19, False),  # Still bound to read its inputs.
        (True, doing(0.5, gap="not counted"), 70, False),
        (False, doing(0.5), 70, False),
    ],
)
def test_against_pytorch_the_limit_is_for_the_products_that_are_done(
    start_is_pytorch, mine, time_us, passes
):
    setup = GEMM.model_copy(update={"library_calls": start_is_pytorch})
    verdict = verdict_on(setup=setup, mine=mine, candidate=time_us, start=180, eager=180)
    assert verdict.correct is passes
    assert ("fewer_flops" in verdict.codes) is passes


def test_half_of_a_triangular_input_need_not_be_read():
    def passes(time_us, redundant_bytes):
        sizes = {"input_bytes": 2**30, "output_bytes": 0, "redundant_bytes": redundant_bytes}
        setup = GEMM.model_copy(update={"workloads": [BenchWorkload({}, Work(**sizes))]})
        return verdict_on(setup=setup, candidate=time_us, start=360).correct

    assert [passes(170, 2**29), passes(150, 2**29), passes(170, 0)] == [True, False, False]


def test_a_win_that_the_host_would_eat_is_flagged():
    assert verdict_on(candidate=200, start=400, eager=180).warnings == []
    (warning,) = verdict_on(candidate=200, start=400, eager=180, host_us=380).warnings
    assert "1.05x" in warning


@pytest.mark.parametrize(("best", "promoted"), [(202.9, False), (203.1, True)])
def test_promotion_is_over_the_best_and_not_the_start(best, promoted):
    verdict = verdict_on(candidate=200, start=1000, eager=180, best=best)
    assert verdict.beats_best is promoted
    assert verdict.beats_start
    assert verdict.speed.gain.speedup == pytest.approx(best / 200)


@pytest.mark.parametrize(
    ("basis", "speedup", "low", "promoted"),
    [
        ("measured", 1.2, 1.009, False),
        ("measured", 1.012, 1.011, True),
        ("estimated", 1.019, None, False),
        ("estimated", 1.021, None, True),
    ],
)
def test_a_gain_must_clear_the_noise(basis, speedup, low, promoted):
    speed = Speed(basis=basis, speedup=speedup, low=low, time_us=1, start_us=speedup)
    assert Verdict(correct=True, speed=speed).beats_best is promoted
    assert Verdict(correct=True, speed=speed).beats_start is promoted
    assert not {"gain", "standing"} & set(speed.model_dump())


def test_torch_compile_gets_the_better_of_its_compiles():
    peers = {"compiled 0": 260, "compiled 1": 220}
    speed = verdict_on(candidate=200, start=1000, eager=300, **peers).speed
    assert (speed.compiled_us, speed.over_compiled.speedup) == (220, pytest.approx(1.1))


def test_the_warning_on_small_shapes_names_the_largest():
    workloads = [BenchWorkload({"n": n}, Work(input_bytes=4 * n)) for n in (1, 8, 64)]
    setup = GEMM.model_copy(update={"workloads": workloads})
    (warning,) = with_estimated_speed(Verdict(correct=None), setup, *[DryRun()] * 3).warnings
    assert ("the largest, n=64, holds" in warning, "n=1" in warning) == (True, False)
