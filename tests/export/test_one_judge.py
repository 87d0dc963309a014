"""The export makes a call, and compares its results, with the judge's own code."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flopsmith.protocol.failures import Refused
from flopsmith.worker.export.runtime.task_calls import TaskCall, WrongNumbers, all_gradients
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.task import Task
from tests.export.finished_runs import CASES, packages_in, python, task_in
from tests.support.machine import has_gpu

TASK = task_in(CASES / "as_judged")


@pytest.fixture(scope="module")
def scores(exported):
    """Its winner is right in training mode alone."""
    winner = TASK.start.replace("if self.training:", "if True:")
    return exported(TASK, winner)


@pytest.mark.slow
def test_a_training_mode_module_is_checked_in_that_mode(scores):
    assert [check for check in scores.checks + scores.patch_checks if check.problem] == []
    assert {"values", "compiles", "gradients"} <= {check.check for check in scores.checks}


@pytest.mark.slow
def test_its_winner_runs_in_that_mode_alone(scores):
    script = """if True:
        import torch, as_judged_op as exported
        torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
        versions, ran = exported.FUNCTIONS["Scores"], []
        winner = versions.winner
        versions.winner = lambda **arguments: (ran.append(1), winner(**arguments))[1]
        model = exported.Scores().requires_grad_(False)
        x = torch.ones(16, 16)
        print([(float(model.train(mode)(x)[0, 0]), len(ran)) for mode in (False, True)])
        print(float(model.seen[0]))
    """
    interpret = "0" if has_gpu() else "1"
    output = python("-c", script, cwd=scores.folder, TRITON_INTERPRET=interpret)
    assert output.splitlines() == ["[(1.0, 0), (2.0, 1)]", "1.0"]


@pytest.mark.slow
def test_mask_values_excuse_no_error_in_the_export(exported):
    export = exported(TASK, TASK.start.replace("x * self.gain", "x * self.gain + 100"))
    assert "fails the check of its values" in export.no_module
    assert (export.patch, export.patch_faults[0].check) == (None, "values")


@pytest.mark.slow
def test_nor_in_the_exported_test(scores):
    file = Path(scores.folder, scores.module)
    right = file.read_text()
    script = "import sys, pytest; sys.modules['flopsmith'] = None; pytest.main(['-q', '-kvalues'])"
    try:
        file.write_text(right.replace("x * self.gain", "x * self.gain + 100", 1))
        assert "WrongNumbers: the output differs" in python("-c", script, cwd=scores.folder)
    finally:
        file.write_text(right)
    assert " failed" not in python("-c", script, cwd=scores.folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_both_draw_the_line_at_the_same_error(dtype):
    def reference(x):
        return x.sigmoid()

    def make_inputs():
        return (torch.randn(4096).to(dtype),)

    call = TaskCall(SimpleNamespace(reference=reference, make_inputs=make_inputs), {}, "cpu")
    x = call.arguments()[0]
    expected, verdicts = expect(Task(reference, make_inputs, [], [], ["x"]), (x,)), set()
    for roundings in (0, 0.25, 0.5, 1, 2, 4, 8, 16):
        got = (reference(x.double()) * (1 + roundings * torch.finfo(dtype).eps)).to(dtype)
        by_export = passes(call.require, lambda _, got=got: got, lambda a: reference(a[0]), True)
        assert by_export == passes(expected.judge, [got])
        verdicts.add(by_export)
    assert verdicts == {True, False}


def passes(check, *arguments):
    try:
        check(*arguments)
    except (Refused, WrongNumbers):
        return False
    return True


@pytest.mark.parametrize("strided", [False, True])
def test_the_upstream_gradient_is_the_judges(strided):
    def make_inputs():
        made = {"function": "f", "args": {"x": torch.ones(3, 4), "frozen": torch.ones(4)}}
        return made | {"wrt": ["x"], "strided_upstream": strided}

    def watched(x, frozen):
        (y := x * frozen).register_hook(upstream.append)
        return y

    call, upstream = TaskCall(SimpleNamespace(reference="", make_inputs=make_inputs), {}, "cpu"), []
    by_export = all_gradients(call.caller(watched), call.arguments())
    torch.testing.assert_close(by_export, list(call.caller(watched)(*call.arguments())[1]))
    assert [gradient.is_contiguous() for gradient in upstream] == [not strided] * 2


@pytest.mark.slow
def test_the_exported_test_needs_only_pytest_torch_and_triton(scores):
    assert packages_in(Path(scores.folder, scores.test)) == {"pytest", "torch", "triton"}


@pytest.mark.slow
def test_it_has_none_of_the_judges_failure_codes(scores):
    assert "forged_reply" not in Path(scores.folder, scores.test).read_text()
