"""Training mode on the simulated GPU, and on a real one."""

import json
import math

import pytest

from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from tests.support.machine import flopsmith, sandbox_kind
from tests.support.simulated import WORKERS, SimulatedGpu
from tests.training.samples import GATED, TWO_PASSES, edited, judge_of, write_task

pytestmark = pytest.mark.slow

CUBE, EXAMPLE = f"{TWO_PASSES / 'ops.py'}:Cube", TWO_PASSES / "try_it.py"
SLOWER = (TWO_PASSES / "slower_overall.py").read_text()
ONCE = edited(SLOWER, "range(4)", "range(1)")


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(WORKERS))
        for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(folder))
        with Pool(SimulatedGpu(folder)) as pool:
            yield pool


def test_the_pair_is_timed_and_its_passes_are_told_apart(simulated, tmp_path):
    (tmp_path / "ops.py").write_text(SLOWER)
    (tmp_path / "use.py").write_text(edited(EXAMPLE.read_text(), "24, 200", "6, 50"))
    with judge_of(f"{tmp_path / 'ops.py'}:Cube", tmp_path / "use.py", [{"x_0": 6}]) as recorder:
        task = recorder.task  # The simulated GPU cannot record.
    with SandboxedJudge.of(task, simulated) as judge:
        verdict, (quick,) = judge.check(ONCE), judge.time_quickly([ONCE])
        profile = judge.profile(ONCE)
    (at,) = verdict.speed.workloads
    assert (verdict.speed.basis, verdict.beats_start, at.mode) == ("measured", True, "training")
    assert [k.name for k in verdict.speed.kernels][1:] == ["forward_kernel", "backward_kernel"]
    assert at.step.forward_us == pytest.approx(at.start_step.forward_us, rel=0.2)
    assert at.start_step.backward_us == pytest.approx(4 * at.step.backward_us, rel=0.2)
    assert at.step.peak_bytes == at.start_step.peak_bytes == 4 * 4 * 6 * 50
    assert quick.time_us > at.step.backward_us
    assert (profile.step.basis, profile.step.backward_us) == ("measured", at.step.backward_us)


def test_a_backward_pass_that_is_wrong_only_when_timed_is_refused(simulated, tmp_path):
    timed = "any(f.name == 'take_turn' for f in __import__('traceback').extract_stack())"
    skips = edited(GATED, "return dx, dx,", f"return dx, dh.clone() if {timed} else dx,")
    shapes = [{"rows": 64, "cols": 128}]
    with judge_of(write_task(tmp_path), shapes=shapes, on=simulated) as judge:
        assert judge.check(judge.task.start).correct
        assert judge.check(GATED).speed.workloads[0].step.saved_bytes == 0
        assert judge.check(skips).failure.code == "wrong_when_timed"


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "wins"), [("faster_backward", True), ("slower_overall", False)])
def test_two_passes_read_right_on_a_card(kernel, wins):
    task = ["--task", CUBE, "--example", EXAMPLE, "--shape", "x_0=8192,x_1=4096"]
    file = TWO_PASSES / f"{kernel}.py"
    done = flopsmith("check", *task, "--kernel", file, "--sandbox", sandbox_kind(), "--json")
    assert done.returncode == 0, done.stderr
    (at,) = json.loads(done.stdout)["speed"]["workloads"]
    assert (at["low"] > 1.1) if wins else (at["high"] < 0.9)
    assert (at["step"]["backward_us"] < at["start_step"]["backward_us"]) == wins
    assert at["step"]["peak_bytes"] == 4 * 4 * 8192 * 4096


@pytest.mark.gpu
def test_a_kernel_beats_eager_training_on_a_card_and_is_timed_against_compile(tmp_path):
    with judge_of(write_task(tmp_path)) as judge:
        verdict = judge.check_against_peers(GATED, math.inf, print)
    assert verdict.beats_start
    assert verdict.speed.compiled_us < verdict.speed.start_us
    assert verdict.speed.workloads[0].step.forward_us > 0
