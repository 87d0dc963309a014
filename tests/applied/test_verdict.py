"""The verdict on a whole step, in the sandbox."""

from dataclasses import replace

import pytest

from flopsmith.export.model import export_model
from flopsmith.judge.model import AppJudge
from flopsmith.judge.pool import Pool
from flopsmith.judge.step import StepJudge
from flopsmith.protocol.model import Setting
from flopsmith.protocol.step import RegionCalls, StepEstimate
from flopsmith.sandbox.choose import choose_sandbox
from tests.applied.toy_regions import sources
from tests.support.machine import has_gpu, sandbox_kind

pytestmark = [pytest.mark.slow, pytest.mark.skipif(has_gpu(), reason="the toy is on the CPU")]


@pytest.fixture(scope="module")
def pool():
    with Pool(choose_sandbox(sandbox_kind())) as pool:
        yield pool


def changed(winner, old, new):
    assert old in winner.source
    return replace(winner, source=winner.source.replace(old, new))


def test_a_wrong_region_is_caught_end_to_end(pool, winners, machine):
    app, mlp, memory = sources(False), winners["Mlp"], winners["Memory"]

    def check(*chosen):
        return judge.check(export_model(app, chosen, machine).module, None, StepEstimate(30, 20))

    with AppJudge(app, pool) as app_judge:
        judge = StepJudge(app_judge, Setting("compiled", "captured"))
        right = check(mlp, memory)
        # The app's own bias is zero, and its first steps write the rows that this one does.
        no_bias = check(changed(mlp, " + down_bias", ""))
        late = check(changed(memory, "tl.load(position)", "tl.minimum(tl.load(position), 5)"))
        unused = check(winners["gate"])
    assert (right.failure, right.objection("Mlp")) == (None, None)
    assert (right.accuracy.reference, right.accuracy.steps) == ("float64", 8)
    assert right.calls == {"Mlp": RegionCalls(16), "Memory": RegionCalls(8)}
    assert (right.speed.basis, right.speed.speedup) == ("estimated", 1.5)
    assert "is an estimate" in right.unchecked[-1]
    assert (no_bias.failure.code, late.failure.code) == ("mismatch", "mismatch")
    assert "times as far from the float64 reference" in late.objection("Memory")
    assert unused.correct
    assert unused.objection("gate") == "its winner never ran in the step, and 16 calls fell back"


def test_an_app_that_cannot_last_or_run_wide_still_gets_an_honest_verdict(pool, winners, machine):
    script = sources(True).files["project/toy_app.py"] + (
        "\nBUILT, _step = (*build(), iter(range(50))), step\n"
        "def build():\n    return BUILT\n"
        "def step(model, tokens, batches):\n    next(batches)\n"
        "    assert (loss := _step(model, tokens)).dtype == torch.float32\n    return loss\n"
    )
    app = replace(sources(True), files={"project/toy_app.py": script})
    winner = changed(winners["gate"], "Gate.apply(a, b)", "a * b.sigmoid()")
    with AppJudge(app, pool) as app_judge:
        judge = StepJudge(app_judge, Setting(), seconds=60)
        judge.is_timed = True
        verdict = judge.check(export_model(app, [winner], machine).module)
    assert (verdict.correct, verdict.accuracy.reference) == (True, "float32")
    assert "because it does not run in a wider dtype" in verdict.unchecked[0]
    assert verdict.speed.low < verdict.speed.high


def test_wrong_gradients_are_caught_and_a_slower_step_is_not_kept(pool, winners, machine):
    app, gate = sources(True), winners["gate"]
    in_pytorch = changed(gate, "Gate.apply(a, b)", "a * b.sigmoid()")
    # Alone, one call of it is as fast as any. It makes a later call wait.
    waiting = "CALLS = [0]\ndef run(a, b):\n    CALLS[0] += 1\n"
    waiting += "    if CALLS[0] % 2 == 0:\n        __import__('time').sleep(0.03)\n"
    wrong, slow, plain = (
        export_model(app, [winner], machine).module
        for winner in (
            changed(gate, "upstream * b.sigmoid(),", "1.001 * upstream * b.sigmoid(),"),
            changed(in_pytorch, "def run(a, b):\n", waiting),
            in_pytorch,
        )
    )
    with AppJudge(app, pool) as app_judge:
        judge = StepJudge(app_judge, Setting(), seconds=60)
        judge.is_timed = True
        refused, slower = judge.check(wrong), judge.check(slow, best=plain)
    assert refused.failure.message.startswith("the gradient of ")
    assert slower.correct
    assert slower.calls == {"gate": RegionCalls(12, 0, timed=2)}
    assert slower.speed.basis == "measured"
    assert slower.speed.time_us > 30_000
    assert slower.speed.standing == slower.speed.over_best.standing == "slower"
    assert slower.objection("gate").startswith("the step is slower than the best PyTorch setting")
