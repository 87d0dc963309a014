"""Training mode through the commands, the prompt and the built-in tasks."""

import json
from dataclasses import replace

import pytest

import flopsmith
from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.protocol.errors import UsageError
from flopsmith.store.bench_folder import BenchFolder
from tests.agents.test_prompts import prompt
from tests.support import machine
from tests.support.scripted_judge import make_setup
from tests.training.samples import GATED, TASK, TWO_PASSES, edited, judge_of, write_task

CUBE = ["--task", f"{TWO_PASSES / 'ops.py'}:Cube", "--example", TWO_PASSES / "try_it.py"]


def test_plain_bench_means_the_twelve_and_training_has_eight(tmp_path):
    forward, training = built_in_tasks("forward"), built_in_tasks("training")
    assert (len(forward), len(training)) == (12, 8)
    assert list(BenchFolder.new(tmp_path, [], {}).tasks) == forward


def test_a_built_in_task_has_its_training_twin_under_that_mode():
    assert read_task("cross_entropy", mode="training").name == "cross_entropy_training"
    assert read_task("cross_entropy").mode == "forward"


@pytest.mark.parametrize("given", [{"mode": "backward"}, {"max_memory": 0.5}])
def test_a_bad_value_names_its_flag(given):
    with pytest.raises(UsageError, match=r"--(mode|max-memory) is"):
        flopsmith.check("softmax", **given)


def test_only_a_training_prompt_has_the_training_part():
    setup = make_setup()
    workloads = [replace(at, mode="training", wrt=["x", "gain"]) for at in setup.workloads]
    text = prompt(setup.model_copy(update={"workloads": workloads, "max_memory": 1.25}))
    for part in ("gradients of `x`, `gain`", "Recomputation", "split reductions", "1.25 times"):
        assert part in text
    assert "backward" not in prompt(setup)


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in_tasks("training"))
def test_each_training_task_starts_from_a_correct_kernel(name):
    with judge_of(name) as judge:
        verdict, profile = judge.check(judge.task.start), judge.profile(judge.task.start)
    assert verdict.correct
    assert "no_float64" not in verdict.codes
    assert 0 < profile.floor_us < profile.step.backward_us
    lines = judge.task.start.count("\n")
    assert all((finding.line or 0) <= lines for finding in profile.findings)


@pytest.mark.slow
def test_a_run_keeps_the_faster_backward_pass_and_its_mode(tmp_path):
    run, where = tmp_path / "run", ["--sandbox", machine.sandbox_kind(), "--json"]
    first = ["--kernel", TWO_PASSES / "faster_backward.py", "--model", "builtin", "--no-tune"]
    done = machine.flopsmith("run", *CUBE, *first, "--out", run, *where)
    assert done.returncode == 0, done.stderr
    (attempt,) = json.loads(done.stdout)["attempts"]
    assert attempt["promoted"]
    assert "backward" in attempt["feedback"]
    assert "Saved for backward" in (run / "report.html").read_text()
    assert machine.flopsmith("run", "--resume", run, "--mode", "training", *where).returncode == 0
    refused = machine.flopsmith("run", "--resume", run, "--mode", "forward", *where)
    assert (refused.returncode, "keeps its --mode" in refused.stdout) == (2, True)


@pytest.mark.slow
def test_the_tuner_tunes_the_backward_kernel(tmp_path):
    start = edited(GATED, "tile_rows = 32", "tile_rows = 1")
    folder = write_task(tmp_path / "task", TASK, start)
    result = flopsmith.optimize(
        folder,
        "builtin",
        mode="training",
        effort="quick",
        out=tmp_path / "run",
        sandbox=machine.sandbox_kind(),
    )
    (at,) = result["best"]["verdict"]["speed"]["workloads"]
    assert at["step"]["backward_us"] < 0.9 * at["start_step"]["backward_us"]
