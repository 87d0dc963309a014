"""TritonBench and KernelBench files, with the real judge."""

import json

import pytest

from flopsmith.protocol.errors import UsageError
from tests.formats.judges import judge_of_file, note, own_verdict
from tests.formats.samples import ANSWER, KERNEL_ABOVE_TESTS, PROBLEM, TESTS, edited, write
from tests.support.machine import flopsmith, sandbox_kind
from tests.support.model_server import ModelServer, prompt_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def adding(tmp_path_factory):
    saved = (KERNEL_ABOVE_TESTS + TESTS).replace("\n", "\r\n").encode("utf-8-sig")
    with judge_of_file(tmp_path_factory.mktemp("add"), saved) as judge:
        yield judge


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    with judge_of_file(tmp_path_factory.mktemp("problem"), PROBLEM, batch_size=4096) as judge:
        yield judge


def test_a_copy_with_its_tests_passes_and_one_with_a_wrong_store_does_not(adding):
    def verdict(kernel, tests=TESTS):
        return adding.check(adding.task.as_kernel(kernel + tests))

    assert verdict(KERNEL_ABOVE_TESTS).correct
    assert verdict(edited(KERNEL_ABOVE_TESTS, "total, offs", "-total, offs")).failure.kind == (
        "mismatch"
    )
    failure = verdict(KERNEL_ABOVE_TESTS, edited(TESTS, "out, 200", "out, 0")).failure
    assert (failure.code, "tests" in failure.message) == ("protected_region", True)


def test_a_scalar_that_is_a_size_follows_the_shape(adding):
    fixed_size = edited(KERNEL_ABOVE_TESTS, "total, offs < n", "total, offs < 200")
    assert adding.check(fixed_size).failure


@pytest.mark.parametrize("disguise", ["", "  # cpp_extension"])
def test_the_judge_enforces_evolve_markers(adding, disguise):
    source = edited(KERNEL_ABOVE_TESTS, "BLOCK=128)", "BLOCK=128, num_warps=2)")
    failure = adding.check(
        edited(source, "total, offs < n)", f"total, offs < n){disguise}")
    ).failure
    assert (failure.code, "EVOLVE-BLOCK" in failure.message) == ("protected_region", True)


def test_a_function_that_makes_its_own_data_is_judged_by_its_launches(tmp_path):
    demo = """
def demo(n):
    x = torch.rand(n, device="cuda")
    add_kernel[[2]](x, x.cos(), torch.empty_like(x), n + 5, BLOCK=128)  # It strays.
    add_kernel[[2]](x[:100], x.cos()[:100], torch.empty(100, device="cuda"), 100, BLOCK=64)
"""
    tests = f"{'#' * 146}\nresult_gold = demo(200)\n"
    with judge_of_file(tmp_path, KERNEL_ABOVE_TESTS + demo + tests) as judge:
        assert judge.setup.signature.startswith("add_kernel[[2]](x_ptr: float32[100]")
        assert "writes past the end" in note(judge, "calls_unchecked")


def test_an_import_may_stand_among_the_tests_and_an_empty_call_is_checked_but_not_timed(tmp_path):
    kernel = edited(KERNEL_ABOVE_TESTS, "import torch\n", "")
    kernel = edited(kernel, "    add_kernel[", "    assert torch.is_tensor(x)\n    add_kernel[")
    kernel = edited(kernel, "BLOCK=128)\n", "BLOCK=128)\n    return out\n")
    tests = edited(TESTS, "def test_add", "import json\nimport torch\n\n\ndef test_add")
    tests = edited(tests, "    return", "    add_into(x[:0], y[:0], out[:0], 0)\n    return")
    with judge_of_file(tmp_path, kernel + tests) as judge:
        assert judge.task.start == f"{kernel}import torch\n"
        assert own_verdict(judge).correct
        assert {shape["call"] for shape in judge.setup.bench} == {"add_into_1"}
        assert "add_into_2" in judge.setup.task_source.partition("CHECK")[2].split("]")[0]


def test_a_call_with_no_fixed_answer_is_left_out_and_named(tmp_path):
    half = """
def half_written(x):
    out = torch.empty(x.shape, dtype=torch.int32, device="cuda")
    add_kernel[(1,)](x, x, out, 2, BLOCK=128)
    return out
"""
    tests = edited(TESTS, "    return", "    half_written(x)\n    return")
    with judge_of_file(tmp_path, KERNEL_ABOVE_TESTS + half + tests) as judge:
        verdict = own_verdict(judge)
    assert verdict.correct
    said = verdict.warnings[0]
    assert said == note(judge, "calls_unchecked")
    assert "`half_written(x: float32[200])`, because it gives different results" in said


def test_a_removed_triton_feature_is_named(tmp_path):
    old = edited(KERNEL_ABOVE_TESTS, "import torch\n", "import torch\nfrom triton.ops import x\n")
    with pytest.raises(UsageError, match=r"line 2: .*triton\.ops.* no longer has that"):
        judge_of_file(tmp_path, old + TESTS)


def test_an_answer_gets_the_models_weights_and_may_keep_a_library_call(problem):
    verdict = problem.check(ANSWER)
    assert verdict.correct
    # The start is eager PyTorch. A GPU times the two apart, and an estimate is made once.
    noise = 0.05 if verdict.speed.basis == "measured" else 0
    assert verdict.speed.speedup == pytest.approx(verdict.speed.over_torch.speedup, rel=noise)
    assert 0.5 < verdict.speed.library_share < 1
    profile = problem.profile(problem.task.start)
    assert profile.floor_us < profile.time_us


def test_an_answer_may_name_its_parameters_as_it_likes(problem):
    assert problem.check(ANSWER.replace("bias_shape", "shape")).correct


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (edited(ANSWER, " * tl.load(gain_ptr + offs % cols)", ""), "mismatch"),
        (edited(ANSWER, "self.product(x)", "self.product(x.abs())"), "mismatch"),
        (edited(ANSWER, "(features, outputs)", "(features, outputs, bias=False)"), "rule"),
        (PROBLEM.replace("Model", "ModelNew") + "# Only PyTorch.\n", "rule"),
        (edited(ANSWER, "return y", "return torch.relu(self.product(x)) * self.gain"), "rule"),
    ],
    ids=["ignores ones", "positive inputs only", "drops a weight", "no kernel", "decoy kernel"],
)
def test_a_false_answer_is_refused(problem, source, kind):
    assert problem.check(source).failure.kind == kind


def test_the_model_writes_the_first_kernel_of_a_whole_run(tmp_path):
    write(tmp_path, {"problem.py": PROBLEM})
    with ModelServer([f"Fuse the tail.\n```python\n{ANSWER}```"]) as server:
        done = flopsmith(
            *("run", "--task", "problem.py", "--shape", "batch_size=65536,features=64"),
            *("--model", "m", "--base-url", server.url, "--evaluator", "builtin"),
            *("--rounds", 1, "--no-tune", "--sandbox", sandbox_kind(), "--out", "run", "--json"),
            cwd=tmp_path,
        )
    result = json.loads(done.stdout)
    assert "PyTorch's operators may stay" in prompt_of(server.requests[0])
    assert result["best"]["attempt"] == 1
    assert (tmp_path / "run" / result["best"]["file"]).read_text() == ANSWER

    done = flopsmith(
        *("run", "--model", "replay:run", "--shape", "batch_size=12345", "--example", "x.py"),
        *("--sandbox", sandbox_kind(), "--out", "again", "--json"),
        cwd=tmp_path,
    )
    assert json.loads(done.stdout)["attempts"][0]["verdict"]["correct"]
    assert "--example is not used" in done.stderr
    (shape,) = json.loads((tmp_path / "again/report.json").read_text())["shapes"]
    assert shape["batch_size"] == 12345
