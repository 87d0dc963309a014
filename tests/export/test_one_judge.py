"""The export makes a call, and compares its results, with the judge's own code."""

import ast
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flopsmith.export import module, retest
from flopsmith.export.linker import carried
from flopsmith.export.statements import File
from flopsmith.graph.exporting import export_run
from flopsmith.protocol.failures import Refused
from flopsmith.worker.export.carried.cases import Case, WrongNumbers, all_gradients
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.task import Task
from tests.export.finished_runs import CASES, finished_run, python, task_in
from tests.support.machine import has_gpu, sandbox_kind

TASK = task_in(CASES / "as_judged")


def exported(winner, folder):
    run = finished_run(folder / "run", TASK, winner)
    return export_run(run, None, {"sandbox": sandbox_kind()}, print)


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """Its winner is right in training mode alone."""
    winner = TASK.start.replace("if self.training:", "if True:")
    return exported(winner, tmp_path_factory.mktemp("scores"))


def test_a_training_mode_module_is_checked_in_that_mode(scores):
    assert [check for check in scores.checks + scores.patch_checks if check.problem] == []
    assert {"values", "compiles", "gradients"} <= {check.check for check in scores.checks}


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


def test_mask_values_excuse_no_error_in_the_export(tmp_path):
    export = exported(TASK.start.replace("x * self.gain", "x * self.gain + 100"), tmp_path)
    assert "fails the check of its values" in export.no_module
    assert (export.patch, export.patch_faults[0].check) == (None, "values")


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

    case = Case(SimpleNamespace(reference=reference, make_inputs=make_inputs), {}, "cpu")
    x = case.arguments()[0]
    expected, verdicts = expect(Task(reference, make_inputs, [], [], ["x"]), (x,)), set()
    for roundings in (0, 0.25, 0.5, 1, 2, 4, 8, 16):
        got = (reference(x.double()) * (1 + roundings * torch.finfo(dtype).eps)).to(dtype)
        by_export = passes(case.require, lambda _, got=got: got, lambda a: reference(a[0]), True)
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
        call = {"function": "f", "args": {"x": torch.ones(3, 4), "frozen": torch.ones(4)}}
        return call | {"wrt": ["x"], "strided_upstream": strided}

    def watched(x, frozen):
        (y := x * frozen).register_hook(upstream.append)
        return y

    case, upstream = Case(SimpleNamespace(reference="", make_inputs=make_inputs), {}, "cpu"), []
    by_export = all_gradients(case.caller(watched), case.arguments())
    torch.testing.assert_close(by_export, list(case.caller(watched)(*case.arguments())[1]))
    assert [gradient.is_contiguous() for gradient in upstream] == [not strided] * 2


@pytest.mark.parametrize("files", [retest.SUPPORT, module.SUPPORT])
def test_no_two_copied_files_define_the_same_name(files):
    body = [s for s in File.of(carried(*files)).body if not s.is_import]
    counts = Counter(name for statement in body for name in statement.binds)
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_exported_test_needs_only_pytest_torch_and_triton(scores):
    nodes = list(ast.walk(ast.parse(Path(scores.folder, scores.test).read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    packages = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert packages == {"pytest", "torch", "triton"}
