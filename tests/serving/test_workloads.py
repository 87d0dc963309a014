"""Every timed shape has its own speed, and a gain at one never hides a loss at another."""

from pathlib import Path

import pytest

from flopsmith.agents.attempt import route_of
from flopsmith.agents.wording import describe_verdict
from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.speed import with_measured_speed
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.measurements import Benchmark
from flopsmith.protocol.referee import BenchWorkload, Work
from flopsmith.report.page.render import render_page
from flopsmith.report.terminal import show_verdict
from tests.judge.test_speed import GEMM, PRODUCT, steady
from tests.report.pages import make_record, text_of
from tests.report.test_page import printed

DECODE_AND_PREFILL = Path(__file__).parent / "shapes" / "decode_and_prefill"


def verdict_on(decode, prefill, weights=(1, 1)):
    """Each has the times of the candidate, the start and perhaps the best."""
    workloads = [
        BenchWorkload({"call": "project_1", "m": 1}, Work(input_bytes=2**24), weights[0]),
        BenchWorkload({"call": "project_1", "m": 4096}, PRODUCT, weights[1]),
    ]
    names = ("candidate", "start", "best")
    benchmarks = [Benchmark(steady(dict(zip(names, at, strict=False)))) for at in (decode, prefill)]
    setup = GEMM.model_copy(update={"workloads": workloads})
    return with_measured_speed(Verdict(correct=True), setup, benchmarks, DryRun(), DryRun())


def test_the_speedup_is_the_weighted_geomean_of_the_workloads():
    speed = verdict_on((10, 160), (200, 200), weights=(3, 1)).speed
    assert [(at.shape, at.mode, at.start_us, at.time_us) for at in speed.workloads] == [
        ({"m": 1}, "forward", 160, 10),
        ({"m": 4096}, "forward", 200, 200),
    ]
    assert [at.speedup for at in speed.workloads] == pytest.approx([16, 1])
    assert speed.low < speed.speedup == pytest.approx(8)
    assert (speed.time_us, speed.start_us) == (210, 360)


@pytest.mark.parametrize(
    ("decode", "prefill", "beats_start", "beats_best"),
    [
        ((20, 20), (200, 800), True, True),
        ((20.2, 20), (200, 800), True, True),
        ((21, 20), (200, 800), False, False),
        ((15, 20, 10), (200, 800, 800), True, False),
        ((20.4, 20, 20.2), (200, 800, 800), False, False),  # Small losses do not add up.
    ],
)
def test_a_clear_loss_at_one_shape_is_no_win(decode, prefill, beats_start, beats_best):
    verdict = verdict_on(decode, prefill)
    assert verdict.speed.gain.speedup > 1.5
    assert (verdict.beats_start, verdict.beats_best) == (beats_start, beats_best)
    assert ("slower_at_a_shape" in verdict.codes) is not beats_best
    assert route_of(verdict) == ("good" if beats_start else "slow")


def test_an_impossible_time_at_a_small_shape_does_not_hide_behind_a_large_one():
    failure = verdict_on((2, 20), (800, 800)).failure
    assert failure.code == "impossible_time"
    assert "m=1," in failure.message


def test_the_loss_shows_in_the_feedback_the_terminal_and_the_page():
    verdict = verdict_on((40, 20), (200, 1600))
    assert "m=1: 0.50x (40.0 us against 20.0 us), a loss" in describe_verdict(verdict)
    lines = printed(show_verdict, verdict, "").splitlines()
    assert any("m=4096" in line and "8.00x" in line for line in lines)
    page = render_page(make_record(speed={"workloads": verdict.speed.workloads}))
    assert "0.50x (0.50 to 0.50), slower" in text_of(page, "verdict")


@pytest.mark.slow
def test_a_kernel_for_prefill_alone_shows_its_estimated_loss_at_decode(judges_pool):
    shapes = [{"a_0": m, "a_1": 4096, "b_1": 4096} for m in (1, 4096)]
    task = read_task(DECODE_AND_PREFILL / "ops.py", str(DECODE_AND_PREFILL / "try_it.py"), shapes)
    with SandboxedJudge.of(task, judges_pool, "sm_90") as judge:
        verdict = judge.check((DECODE_AND_PREFILL / "prefill_only.py").read_text())
    decode, prefill = verdict.speed.workloads
    assert decode.speedup < 0.8 < 1.2 < prefill.speedup
    assert verdict.speed.speedup == pytest.approx((decode.speedup * prefill.speedup) ** 0.5)
    assert verdict.correct
    assert not verdict.beats_best
