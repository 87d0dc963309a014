import pytest

from flopsmith.agents.attempt import route_of
from flopsmith.agents.tuner.worth import replaces
from flopsmith.judge.cards import card_for_target, datasheet_ceilings
from flopsmith.judge.ceilings import cached_ceilings
from flopsmith.judge.evidence import Operator, Survey
from flopsmith.judge.setup import Setup, Work
from flopsmith.judge.speed import Race, with_measured_speed
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.protocol.measurements import Measurement, Sample
from flopsmith.worker import stopwatch
from flopsmith.worker.refusal import Refused

H100 = card_for_target("sm_90")
GEMM = Setup(
    task="gemm",
    task_source="",
    start_source="",
    bench=[{}],
    signature="run(float16[4096, 4096], float16[4096, 4096])",
    work=Work(input_bytes=2**26, output_bytes=2**25, matrix_flops=2 * 4096**3, operators=["mm"]),
    card=H100,
    ceilings=datasheet_ceilings(H100),
    has_gpu=True,
    torch_version="2.11",
    triton_version="3.6",
)


def steady(times):
    return {name: Measurement([[Sample(us, [])]] * 12) for name, us in times.items()}


def verdict_on(host_us=10, setup=GEMM, mine=None, stress=(), **times):
    laps = {lane: [{"us": us, "kernels": [(lane, us)]}] * 12 for lane, us in times.items()}
    stress = {data: steady(there) for data, there in dict(stress).items()}
    races = [Race(laps=laps, measurements=steady(times), host_us=host_us, stress=stress)]
    return with_measured_speed(Verdict(correct=True), setup, races, Survey(), mine)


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
    assert verdict.beats_best is verdict.speed.beats_start is replaces(verdict, "") is wins
    assert route_of(verdict) == ("good" if wins else "slow")
    assert any("`q` multiplied by 4 it takes 251" in text for text in verdict.warnings) is not wins


def test_a_time_under_the_datasheet_is_refused():
    assert verdict_on(candidate=140, start=1000, torch=180).correct
    failure = verdict_on(candidate=138, start=1000, torch=180).failure
    assert failure.kind == "rule"
    assert "138.9 us" in failure.message


def doing(share, **more):
    flops = int(share * GEMM.work.matrix_flops)
    product = Operator(
        name="mm", line=1, shape=0, repeats=1, reads={}, writes={}, matrix_flops=flops
    )
    return Survey(operators=[product], **more)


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
    verdict = verdict_on(setup=setup, mine=mine, candidate=time_us, start=180, torch=180)
    assert verdict.correct is passes
    assert any("of the matrix FLOPs" in each for each in verdict.warnings) is passes


def test_half_of_a_triangular_input_need_not_be_read():
    def passes(time_us, redundant_bytes):
        sizes = {"input_bytes": 2**30, "output_bytes": 0, "redundant_bytes": redundant_bytes}
        setup = GEMM.model_copy(update={"work": Work(**sizes, matrix_flops=0, operators=[])})
        return verdict_on(setup=setup, candidate=time_us, start=360).correct

    assert [passes(170, 2**29), passes(150, 2**29), passes(170, 0)] == [True, False, False]


def test_a_win_that_the_host_would_eat_is_flagged():
    assert verdict_on(candidate=200, start=400, torch=180).warnings == []
    (warning,) = verdict_on(candidate=200, start=400, torch=180, host_us=380).warnings
    assert "1.05x" in warning


@pytest.mark.parametrize(("best", "promoted"), [(202.9, False), (203.1, True)])
def test_promotion_is_over_the_best_and_not_the_start(best, promoted):
    verdict = verdict_on(candidate=200, start=1000, torch=180, best=best)
    assert verdict.beats_best is promoted
    assert verdict.speed.beats_start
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
    assert speed.beats_start is promoted
    assert not {"gain", "beats_start"} & set(speed.model_dump())


def test_torch_compile_gets_the_better_of_its_compiles():
    peers = {"compiled 0": 260, "compiled 1": 220}
    speed = verdict_on(candidate=200, start=1000, torch=300, **peers).speed
    assert (speed.compiled_us, speed.over_compiled.speedup) == (220, pytest.approx(1.1))


def test_ceilings_are_measured_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measurements = iter([GEMM.ceilings])
    found = [cached_ceilings(H100, "2.11", lambda: next(measurements)) for _ in range(2)]
    assert found == [GEMM.ceilings] * 2


def trace(*work):
    """One lap, whose markers are at 0 to 10 us and at 100 us on stream 7."""
    markers = [(0, 10, 7, "spin_kernel"), (100, 101, 7, "spin_kernel")]
    return sorted(
        stopwatch._Activity(a * 1000, b * 1000, *rest) for a, b, *rest in (*markers, *work)
    )


def test_a_lap_holds_the_work_of_all_streams_and_none_of_the_judges():
    activities = trace(
        (-9, -1, 7, "flush"), (11, 50, 7, "k"), (12, 99, 9, "k"), (102, 110, 7, "copy")
    )
    (window,) = stopwatch._windows(activities, 1, "k".__eq__)
    assert [each.stream for each in window] == [7, 9]


def test_the_gpu_is_idle_only_while_no_stream_is_busy():
    work = trace((11, 40, 7, "k"), (12, 20, 9, "k"), (25, 30, 9, "k"), (42, 50, 7, "k"))
    (window,) = stopwatch._windows(work, 1, "k".__eq__)
    assert stopwatch._gaps_us(window) == [2]


@pytest.mark.parametrize(
    "stray",
    [(12, 150, 9, "k"), (105, 150, 7, "k"), (105, 150, 9, "gemm"), (50, 51, 7, "spin_kernel")],
)
def test_work_that_outlives_its_call_is_refused(stray):
    with pytest.raises(Refused):
        stopwatch._windows(trace((11, 50, 7, "k"), stray), 1, "k".__eq__)
