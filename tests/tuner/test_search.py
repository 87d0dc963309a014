from itertools import count
from math import log2

import pytest

from flopsmith.judge.verdict import Speed, Stress, Verdict
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import DryRun
from flopsmith.tuner.tune import tune
from tests.support.surface_judge import SurfaceJudge, settings
from tests.support.tuner_kernels import COPY, GEMM, ROW_SUM, file_of

GRID = 'grid = lambda meta: (triton.cdiv(n, meta["Q"]), triton.cdiv(n, meta["P"]))\n'
PLAIN_GEMM = file_of(GEMM, GRID + "gemm[grid](0, n, n, n, P=32, Q=32, R=32)")
PLAIN_COPY = file_of(COPY, "copy[(triton.cdiv(n, 128),)](0, n, B=128)")


def bowl(slope=0.1, **best):
    """Each doubling away from the best costs a share of the time."""

    def cost(launches):
        now = settings(launches[0])
        return 100 * (1 + slope * sum(abs(log2(now[k] / value)) for k, value in best.items()))

    return cost


def ridge(launches):
    """The best tiles pay only together with the warps that hold them."""
    now = settings(launches[0])
    if (now["P"] + now["Q"]) * now["R"] * now["num_stages"] * 2 > 227 * 1024:
        return "does not fit"
    mismatch = abs(log2(now["P"] * now["Q"] / now["num_warps"] / 4096))
    return bowl(P=256, Q=128, R=64, num_stages=4)(launches) * (1 + 0.3 * mismatch)


@pytest.mark.parametrize("seed", range(3))
def test_reaches_the_best_config_through_noise_in_few_batches(seed):
    judge = SurfaceJudge(ridge, 4096, gpu=True, seed=seed)
    tuning = tune(judge, PLAIN_GEMM, "thorough")
    assert (
        tuning.summary
        == "P 32 -> 256, Q 32 -> 128, R 32 -> 64, num_warps 4 -> 8, num_stages 3 -> 4"
    )
    assert "P=256, Q=128, R=64, num_warps=8, num_stages=4)" in tuning.source
    assert judge.checked == [tuning.source]
    assert len(judge.batches) <= 10
    assert {trial.basis for trial in tuning.trials} == {"measured"}


def test_says_when_time_ended_the_search(monkeypatch):
    assert not tune(SurfaceJudge(ridge, 4096), PLAIN_GEMM, "thorough").cut_short
    monkeypatch.setattr("flopsmith.tuner.search.working_seconds", count(step=1000).__next__)
    tuning = tune(SurfaceJudge(ridge, 4096), PLAIN_GEMM, "thorough")
    assert tuning.cut_short
    assert len(tuning.trials) < 20


def test_never_compiles_an_accumulator_that_must_spill():
    tuning = tune(
        SurfaceJudge(bowl(P=512, Q=512, num_warps=1), 4096, gpu=True), PLAIN_GEMM, "thorough"
    )
    shares = [t.config["P"] * t.config["Q"] / t.config["num_warps"] / 32 for t in tuning.trials]
    assert max(shares) == 128


@pytest.mark.parametrize(("effort", "trials"), [("brief", 8), ("thorough", 20)])
def test_estimates_are_bounded_repeatable_and_called_estimates(effort, trials):
    judge, lines = SurfaceJudge(ridge, 4096), []
    tuning = tune(judge, PLAIN_GEMM, effort, lines.append)
    timed = [source for batch in judge.batches for source in batch]
    assert len(timed) == len(set(timed)) == len(tuning.trials) == trials
    assert tuning == tune(SurfaceJudge(ridge, 4096), PLAIN_GEMM, effort)
    assert all(
        "(estimated)" in line for line in [*lines, *tuning.table().split("\n")] if " us" in line
    )
    assert tuning.table(2).endswith(f"and {trials - 2} more")
    assert ridge(judge.launches(tuning.source)) <= 130


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_gain(seed):
    judge = SurfaceJudge(lambda _: 100, 2**24, gpu=True, seed=seed)
    tuning = tune(judge, PLAIN_COPY, "thorough")
    assert tuning.source is None
    assert "more than noise" in tuning.summary
    assert not judge.checked


def test_what_gains_nothing_is_not_written():
    tuning = tune(SurfaceJudge(bowl(B=2048), 2**24), PLAIN_COPY, "thorough")
    assert tuning.source == PLAIN_COPY.replace("128", "2048")


@pytest.mark.parametrize(("gain", "written"), [(1.01, False), (1.1, True)])
def test_an_amd_option_has_to_earn_its_place(gain, written):
    def cost(launches):
        return bowl(B=2048)(launches) / (gain if settings(launches[0])["waves_per_eu"] else 1)

    tuning = tune(SurfaceJudge(cost, 2**24, target="gfx942"), PLAIN_COPY, "thorough")
    assert ("waves_per_eu" in tuning.source) is written


def test_each_launch_gets_its_own_best():
    body = "copy[(triton.cdiv(n, 128),)](0, n, 128)\nrow_sum[(8,)](0, n, 128)"
    judge = SurfaceJudge(lambda both: bowl(B=1024)(both) + bowl(B=8192)(both[1:]), 2**24)
    tuning = tune(judge, file_of(COPY + ROW_SUM, body), "thorough")
    assert [launch.constants["B"] for launch in judge.launches(tuning.source)] == [1024, 8192]


@pytest.mark.parametrize("pinned", ["P", "Q", "R"])
def test_learns_which_knob_was_not_free(pinned):
    def correct(launches):
        return launches[0].constants[pinned] == 32

    judge = SurfaceJudge(bowl(P=128, Q=128, R=128), 4096, correct=correct)
    tuning = tune(judge, PLAIN_GEMM, "thorough")
    assert judge.launches(tuning.source)[0].constants == {"P": 128, "Q": 128, "R": 128, pinned: 32}
    assert f"left {pinned} alone" in tuning.summary
    assert "failed the full check: wrong output" in tuning.table(99)
    assert all(trial.dropped for trial in tuning.trials if trial.config[pinned] != 32)


@pytest.mark.parametrize("fragile_knob", ["P", None])
def test_a_config_that_is_fast_only_on_some_data_gives_way_to_one_that_is_not(fragile_knob):
    class Stressing(SurfaceJudge):
        def check(self, source, best=None):
            values = settings(self.launches(source)[0])
            kept = 2 if fragile_knob and values[fragile_knob] == 32 else 1
            stress = Stress(data="with heavy tails", speedup=kept, time_us=1, start_us=kept)
            speed = Speed(basis="measured", speedup=2, time_us=1, start_us=2, stress=stress)
            return Verdict(correct=True, speed=speed)

    tuning = tune(Stressing(bowl(P=128, Q=128, R=128), 4096), PLAIN_GEMM, "thorough")
    assert "Q 32 -> 128" in tuning.summary
    assert ("P 32 -> 128" in tuning.summary) is (fragile_knob is None)


def test_nothing_unchecked_is_returned():
    judge = SurfaceJudge(ridge, 4096, correct=lambda _: False)
    tuning = tune(judge, PLAIN_GEMM, "thorough")
    assert tuning.source is None
    assert tuning.summary == "the faster configs failed the full check: wrong output"
    assert len(judge.checked) <= 4


def test_an_input_that_spills_loses_to_one_that_does_not():
    def cost(launches):
        return 100 if launches[0].options["num_warps"] > 4 else "spills"

    assert "num_warps" in tune(SurfaceJudge(cost, 2**24), PLAIN_COPY, "brief").summary
    tuning = tune(SurfaceJudge(lambda _: "spills", 2**24), PLAIN_COPY, "brief")
    assert (tuning.source, tuning.summary) == (None, "no config could be timed: spills")


@pytest.mark.parametrize(
    ("source", "dry_run", "reason"),
    [
        ("def run(:", DryRun(), "can't be read"),
        ("\n" * 6000, DryRun(), "over 5000 lines"),
        (PLAIN_COPY, DryRun(gap="the grid depends on data"), "the grid depends on data"),
        (PLAIN_COPY, DryRun(failure=Failure.of("compile", "bad\nlong")), "bad"),
        (PLAIN_COPY, DryRun(), "no launch"),
    ],
    ids=["syntax", "size", "gap", "failure", "no launch"],
)
def test_says_why_it_cannot_search(source, dry_run, reason):
    judge = SurfaceJudge(None)
    judge.dry_run = lambda _: dry_run
    tuning = tune(judge, source, "brief")
    assert tuning.source is None
    assert reason in tuning.summary
    assert "\n" not in tuning.summary


def test_a_batch_that_is_lost_does_not_take_the_leader_with_it():
    def cost(launches):
        return "the batch crashed" if len(judge.batches) == 2 else bowl(B=1024)(launches)

    judge = SurfaceJudge(cost, 2**24, gpu=True)
    assert "B=1024" in tune(judge, PLAIN_COPY, "thorough").source
