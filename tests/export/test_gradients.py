"""Where the original is differentiable, so is the patched file, and the export checks that."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from subprocess import run
from types import SimpleNamespace

import pytest

from flopsmith.export import bundle
from flopsmith.export.guards import PatchPlan
from flopsmith.export.outcome import NoModule
from flopsmith.formats.registry import read_task
from tests.export import training
from tests.export.finished_runs import CASES, python, shown, task_in

pytestmark = pytest.mark.slow

_KERNELBENCH = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super(Model, self).__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(3, 8)]


def get_init_inputs():
    return [8]
"""
_KERNELBENCH_TASK = """\
import torch

reference = "original.py"
LIBRARY_CALLS = True
BENCH = CHECK = [{}]


def make_inputs():
    call = {"function": "ModelNew", "init": {"args": [8], "kwargs": {}}}
    return call | {"args": {"x": torch.randn(3, 8)}, "weights": {"norm.weight": torch.randn(8)}}
"""


def winner_of(case):
    if case == "unjudged_backward":
        return task_in(CASES / case).start.replace("    tl.store(slope_ptr + at, 2 * x)\n", "")
    return (CASES / case / "winner.py").read_text()


@pytest.fixture(scope="module")
def patch_of(exported):
    """Exports without the op, which other tests cover."""

    def no_module(*_):
        raise NoModule("not_an_op", "none is wanted")

    def patch_of(task, winner):
        with pytest.MonkeyPatch.context() as changes:
            changes.setattr(bundle.Bundle, "_add_module", no_module)
            return exported(task, winner)

    return patch_of


def applied(export, task, folder):
    """The patched file."""
    file = folder / export.patched_file
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(task.origin.data)
    shutil.copy(file, file.with_name("before.py"))
    run(["git", "apply", Path(export.folder, export.patch)], cwd=folder, check=True)
    return file


def passed(export):
    assert [check for check in export.patch_checks if check.problem] == []
    return {check.check for check in export.patch_checks}


@pytest.fixture(scope="module")
def patched(tmp_path_factory, patch_of):
    found = {}
    for case in ("inference", "trained", "unjudged_backward"):
        folder, task = tmp_path_factory.mktemp(case), task_in(CASES / case)
        export = patch_of(task, winner_of(case))
        assert export.patch, shown(export)
        found[case] = export, applied(export, task, folder)
    return found


def outcomes_on(device, patched, **variables):
    folders = [f"{case}={file.parent}" for case, (_, file) in patched.items()]
    return json.loads(python(training.__file__, device, *folders, **variables).splitlines()[-1])


@pytest.fixture(scope="module")
def interpreted(patched):
    return outcomes_on("cpu", patched, TRITON_INTERPRET="1")


@pytest.mark.parametrize("scenario", training.SCENARIOS)
def test_as_a_user_trains_it(interpreted, scenario):
    assert interpreted[scenario] is None, interpreted[scenario]


@pytest.mark.gpu
def test_on_a_card_as_a_user_trains_it(patched):
    assert outcomes_on("cuda", patched) == dict.fromkeys(training.SCENARIOS)


def test_the_export_says_whose_gradients_the_patched_file_has_and_what_it_checked(patched):
    whose = {case: set(export.patch_gradients.values()) for case, (export, _) in patched.items()}
    assert whose == {
        "inference": {"original"},
        "trained": {"winner"},
        "unjudged_backward": {"original"},
    }
    export = patched["inference"][0]
    assert passed(export) == {"values", "winner", "gradients", "double_backward"}
    assert "do_not_copy" in export.codes


def test_the_patch_only_adds_to_the_users_code(patched):
    export = patched["unjudged_backward"][0]
    lines = Path(export.folder, export.patch).read_text().splitlines()[2:]
    assert [line for line in lines if line.startswith("-")] == []


@pytest.mark.parametrize("case", ["inference", "trained", "unjudged_backward"])
def test_a_patch_without_its_guard_fails_the_check_and_is_withheld(patch_of, monkeypatch, case):
    plans_for = bundle.plans_for

    def unguarded(*arguments):
        return [replace(plan, guards={}, inner=()) for plan in plans_for(*arguments)]

    monkeypatch.setattr(bundle, "plans_for", unguarded)
    export = patch_of(task_in(CASES / case), winner_of(case))
    assert [check.check for check in export.patch_faults] == ["gradients"]
    assert export.patch is None
    assert list(Path(export.folder).glob("*.patch")) == []
    assert "Failed: gradients" in shown(export)
    assert "Passed" not in shown(export)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Affine.apply(x, w, bias)", "(Affine.apply if x.requires_grad else _once)(x, w, bias)"),
        ("dy.contiguous()", "dy"),
    ],
    ids=["w alone", "strided upstream"],
)
def test_a_backward_with_a_gap_leaves_all_gradients_to_the_original(patch_of, right, wrong):
    winner = winner_of("trained").replace(right, wrong)
    winner += "\n\ndef _once(x, w, bias):\n    return _launch(x, x, w, bias)\n"
    export = patch_of(task_in(CASES / "trained"), winner)
    assert export.patch_gradients == {"affine": "original", "Layer": "original"}
    assert "gradients" in passed(export)


def test_a_copy_of_a_trainable_global_gets_no_patch(patch_of):
    winner = winner_of("inference").replace("_launch(x, GAIN)", "_launch(x, COPY)")
    export = patch_of(task_in(CASES / "inference"), f"{winner}COPY = GAIN.detach() * 1\n")
    assert "Failed: values" in shown(export)
    assert "Passed: values" not in shown(export)
    assert export.patch is None


@pytest.mark.parametrize("function", ["square", "squared"])
def test_a_backward_behind_another_name(patch_of, function):
    task = task_in(CASES / "unjudged_backward")
    task.files["task.py"] = task.files["task.py"].replace("Square.apply", function)
    export = patch_of(task, winner_of("unjudged_backward"))
    assert export.patch_gradients == {function: "original"}
    assert "gradients" in passed(export)


def test_triton_code_without_a_backward_gets_no_guard_and_no_claim(tmp_path, exported):
    task = task_in(CASES / "clamp")
    winner = task.start.replace("x_ptr += ", "x_ptr = x_ptr + ")
    export = exported(task, winner)
    assert applied(export, task, tmp_path).read_text() == winner
    claims = [line for line in shown(export).splitlines() if line.startswith("Passed")]
    assert len(claims) == 2
    assert "gradients" not in "".join(claims)


def test_a_kernelbench_answer_has_the_weights_and_gradients_of_the_problem(patch_of, tmp_path):
    (file := tmp_path / "norm.py").write_text(_KERNELBENCH)
    task = read_task(file)
    task.files["task.py"], task.pending = _KERNELBENCH_TASK, None
    export = patch_of(task, winner_of("inference").replace("FusedNorm", "ModelNew"))
    script = """if True:
        import torch, norm
        old, new, x = norm.Model(8), norm.ModelNew(8), torch.randn(3, 8)
        new.load_state_dict(old.state_dict())
        for model in (old, new):
            model(x).sum().backward()
        torch.testing.assert_close(new.norm.weight.grad, old.norm.weight.grad)
        with torch.no_grad():
            torch.testing.assert_close(new(x), old(x))
    """
    assert {"gradients", "winner"} <= passed(export)
    python("-c", script, cwd=applied(export, task, tmp_path).parent, TRITON_INTERPRET="1")


def test_a_task_that_cannot_run_here_gets_the_safest_guard_and_no_claim(patch_of, tmp_path):
    task = task_in(CASES / "trained")
    task.files["task.py"] = f"import a_package_of_another_machine\n{task.files['task.py']}"
    export = patch_of(task, winner_of("trained"))
    assert "Passed" not in shown(export)
    assert "a_package_of_another_machine" in export.patch_unchecked
    script = """if True:
        import torch, original
        bias = torch.ones(5, requires_grad=True)
        original.affine(torch.ones(5), torch.ones(5), bias).sum().backward()
        assert bias.grad.tolist() == [1] * 5
    """
    python("-c", script, cwd=applied(export, task, tmp_path).parent)


@pytest.mark.parametrize(("factor", "is_written"), [("2", True), ("3", False)])
def test_an_op_of_the_users_is_compared_with_its_own_old_version(patch_of, factor, is_written):
    task = task_in(CASES / "own_op")
    winner = task.start.replace("x * x", "x**2").replace("2 * dy", f"dy * {factor}")
    export = patch_of(task, winner)
    assert bool(export.patch) == is_written
    assert [check.check for check in export.patch_faults] == ["gradients"] * (not is_written)


def test_a_patch_that_would_never_run_the_winner_is_withheld(patch_of, monkeypatch):
    never = PatchPlan({"affine": [SimpleNamespace(code=lambda site: "False")]})
    monkeypatch.setattr(bundle, "plans_for", lambda *_: [never])
    export = patch_of(task_in(CASES / "trained"), winner_of("trained"))
    assert (export.patch, export.patch_faults[0].check) == (None, "winner")


def test_a_winner_that_turns_gradients_off_on_import_gets_no_patch(patch_of):
    winner = f"{winner_of('trained')}\n\ntorch.set_grad_enabled(False)\n"
    export = patch_of(task_in(CASES / "trained"), winner)
    assert (export.patch, export.patch_faults[0].check) == (None, "gradients")


def test_a_weight_that_the_winner_freezes_still_learns(patch_of, tmp_path):
    task = task_in(CASES / "library")
    task.files["task.py"] = task.files["task.py"].replace(
        '"init": init', '"wrt": ["x", "weight"], "init": init'
    )
    winner = task.start.replace("torch.ones(cols))", "torch.ones(cols), requires_grad=False)")
    export = patch_of(task, winner.replace("x * w * gain", "x * (w * gain)"))
    assert "requires_grad=False" not in applied(export, task, tmp_path).read_text()
    assert "gradients" in passed(export)
