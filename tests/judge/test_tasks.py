"""Tasks that cannot be used are refused with their cause, and odd ones are taken as they are."""

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge, WrongStart
from flopsmith.protocol.errors import UsageError
from tests.support.machine import CASES

TASK = (CASES / "relu/task.py").read_text()
KERNEL = (CASES / "relu/kernel.py").read_text()


def folder_with(tmp_path, task=TASK, kernel=KERNEL):
    (tmp_path / "task.py").write_text(task)
    (tmp_path / "kernel.py").write_text(kernel)
    return tmp_path


@pytest.fixture
def judge_for(judges_pool):
    return lambda folder: SandboxedJudge.of(read_task(folder), judges_pool)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.rand(rows, cols)", "-torch.rand(rows, cols)", "zeros would pass at every"),
        ("torch.relu(x)", "torch.relu(x * 1e-9 + 7)", "a constant output would pass"),
        ("(torch.rand(rows, cols),)", "torch.rand(rows, cols)", "must return a tuple"),
        ("torch.relu(x)", "torch.rellu(x)", r"task.py, line 14, fails.*rellu"),
        ('"rows": 17,', '"rows": 170000,', "the limit is 256 MB"),
    ],
)
@pytest.mark.slow
def test_a_bad_task_is_named_as_such(old, new, message, tmp_path, judge_for):
    folder = folder_with(tmp_path, task=TASK.replace(old, new))
    with judge_for(folder) as judge, pytest.raises(UsageError, match=message):
        _ = judge.setup


@pytest.mark.slow
def test_a_wrong_start_is_the_tasks_fault(tmp_path, judge_for):
    folder = folder_with(tmp_path, kernel=KERNEL.replace("0.0, x)", "0.0, x + 1)"))
    with judge_for(folder) as judge, pytest.raises(WrongStart, match="differs") as raised:
        judge.check(KERNEL)
    assert raised.value.exit_code == 2


@pytest.mark.slow
def test_a_check_that_the_start_fails_is_excused_and_reported(tmp_path, judge_for):
    identity = (CASES / "relu/reject/identity.py").read_text()
    task = TASK.replace("import torch", "import torch\nfrom sizes import COLS")
    (tmp_path / "sizes.py").write_text("COLS = 333")
    with judge_for(folder_with(tmp_path, task.replace("333", "COLS"), identity)) as judge:
        verdict = judge.check(identity + "# A candidate\n")
    assert verdict.correct
    assert "start_fails_too" in verdict.codes


def test_an_unknown_task_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"Did you mean softmax\?.*gemm_fp16"):
        read_task("sofmax")


def test_a_folder_without_a_kernel_says_so(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    with pytest.raises(UsageError, match=r"has no kernel\.py"):
        read_task(tmp_path)


@pytest.mark.slow
def test_fp32_products_are_exact_unless_the_kernel_asks_for_tf32(tmp_path, judge_for):
    task = (CASES / "matmul/task.py").read_text().replace("float16", "float32")
    task = task.replace('    {"m": 13, "n": 21, "k": 2053},\n', "").replace("4096", "256")
    start = (CASES / "matmul/kernel.py").read_text()
    with judge_for(folder_with(tmp_path, task, start)) as judge:
        verdict = judge.check(start)
        assert verdict.correct
        assert 'input_precision="ieee"' in verdict.warnings[0]
        for option in ('input_precision="tf32"', "allow_tf32=True"):
            failure = judge.check(start.replace("dot(a, b)", f"dot(a, b, {option})")).failure
            assert failure.kind == "mismatch"
