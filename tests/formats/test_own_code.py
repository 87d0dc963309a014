"""`--task FILE.py:FUNCTION --example SCRIPT`, with the real judge."""

import json

import pytest

from flopsmith.protocol.errors import UsageError
from flopsmith.pysource.protected import violation
from flopsmith.worker.capture.function import written_for_tf32
from tests.formats.judges import judge_of, judge_of_module, note
from tests.formats.samples import OPS, PACKAGE, edited, write
from tests.support.machine import flopsmith


def judge_of_package(root, function, example, **shape):
    return judge_of(f"{root}/fast/ops.py{function}", root / example, **shape)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("café"), PACKAGE) / "my lib"


@pytest.fixture(scope="module")
def norm(root):
    with judge_of_package(root, ":rms_norm", "try_it.py") as judge:
        yield judge


@pytest.fixture(scope="module")
def tested(root):
    with judge_of_package(root, "", "tests/test_ops.py") as judge:
        yield judge


@pytest.mark.slow
def test_the_call_is_recorded_as_it_was_made(norm):
    assert norm.setup.signature == (
        "rms_norm(x: float16[6, 40] with strides (120, 1), weight: float16[40], scale=2.0)"
    )
    assert sorted(norm.task.files) == [
        "calls.json",
        "example_data.json",
        "original.py",
        "project/fast/__init__.py",
        "project/fast/util.py",
        "task.py",
    ]


@pytest.mark.slow
def test_another_right_kernel_passes_and_tiny_shapes_are_pointed_out(norm):
    verdict = norm.check(edited(OPS, "1 / tl.sqrt(", "tl.rsqrt("))
    assert verdict.correct
    assert "fills the card: x_0=524288,x_1=40" in " ".join(verdict.warnings)


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("x * rstd * w * scale", "x * rstd * scale", "mismatch"),  # The example's weight is ones.
        ("x * rstd * w * scale", "x * rstd * w * 2", "mismatch"),
        ("row * stride_x", "row * cols", "mismatch"),
        ("/ cols + 1e-6", "/ 40 + 1e-6", "mismatch"),
        ("(x, weight, scale=1.0)", "(x, weight, *, scale)", "rule"),
        ("(x, weight, scale=1.0)", "(x, weight, scale=7.0)", "rule"),
        (
            "    return y\n\n\n@triton.jit\ndef _pick",
            "    return y * 1\n@triton.jit\ndef _pick",
            "rule",
        ),
    ],
)
@pytest.mark.slow
def test_what_is_right_only_for_the_example_is_refused(norm, old, new, kind):
    assert norm.check(edited(OPS, old, new)).failure.kind == kind


@pytest.mark.slow
def test_a_pytest_file_with_fixtures_gives_valid_indices(tested):
    assert sorted(tested.setup.functions) == ["pick", "square"]
    assert tested.check(OPS).correct
    wrong = edited(OPS, "row * cols + tl.load(at_ptr + row)", "row * cols + tl.load(at_ptr)")
    assert tested.check(wrong).failure.kind == "mismatch"


@pytest.mark.slow
def test_a_broken_backward_is_refused_though_the_example_never_ran_it(tested):
    failure = tested.check(edited(OPS, "saved_tensors[0], 2", "saved_tensors[0], 1")).failure
    assert failure.kind == "mismatch"
    assert "gradients=True" in failure.message


@pytest.mark.slow
def test_a_backward_must_take_a_strided_gradient_if_the_original_does(tested):
    failure = tested.check(edited(OPS, "upstream.contiguous()", "upstream")).failure
    assert "gradients=strided" in failure.message


@pytest.mark.parametrize(
    ("before", "after", "is_allowed"),
    [
        ("x, block=32", "x, block=64, more=None", True),
        ("x, *, flag=False", "x, flag=False", True),
        ("x, flag=False", "x, flag=True", False),
        ("x, *rest, **named", "x", False),
        ("x, *rest", "x, more=1, *rest", False),
        ("x", "x, *, needed", False),
    ],
)
@pytest.mark.parametrize("form", ["def f({}): ...", "class f:\n def __init__(self, {}): ..."])
def test_every_call_keeps_its_meaning(before, after, is_allowed, form):
    assert (violation(form.format(before), form.format(after), ["f"]) is None) == is_allowed


@pytest.mark.parametrize(
    ("source", "is_tf32"),
    [
        ('tl.dot(a, b)  # TODO: try input_precision="ieee"', True),
        ("dot(a, b)", True),
        ('tl.dot(a, b, input_precision="ieee")', False),
        ("torch.dot(a, b)", False),
    ],
)
def test_only_the_code_says_whether_it_was_written_for_tf32(source, is_tf32):
    assert written_for_tf32(source) == is_tf32


_LAYER = """

class Layer(torch.nn.Module):
    def __init__(self, bounds=(0.5, 2.0)):
        super().__init__()
        self.weight, self.bounds = torch.nn.Parameter(torch.ones(8)), bounds

    def forward(self, x):
        return square(self.weight) * (x + self.bounds[1])


if __name__ == "__main__":
    Layer().cuda()(torch.randn(8, device="cuda")).sum().backward()
"""


@pytest.mark.slow
def test_a_modules_weights_get_their_gradients_and_its_tuple_of_floats_changes(tmp_path):
    source = edited(OPS, "from .util import block_for", "") + _LAYER
    with judge_of_module(tmp_path, source, "Layer") as judge:
        wrong = judge.check(edited(source, "saved_tensors[0], 2", "saved_tensors[0], 1"))
        assert "gradients=True" in wrong.failure.message
        built_in = judge.check(edited(source, "self.bounds[1]", "2.0"))
        assert "setting_1=1.5" in built_in.failure.message


_STEP = """\
import triton
import triton.language as tl


@triton.jit
def _step(g_ptr, m_ptr, at_ptr, decay):
    m_ptr += tl.load(at_ptr + tl.program_id(0))
    tl.store(m_ptr, 0.9 * tl.load(m_ptr) + tl.load(g_ptr + tl.program_id(0)) + decay)


def step(g, m, slots, decay):
    _step[(len(g),)](g, m, slots, decay)


if __name__ == "__main__":
    import torch

    step(torch.randn(3).cuda(), torch.zeros(20).cuda(), torch.tensor([17, 2, 9]).cuda(), 0.0)
"""


@pytest.mark.slow
def test_state_and_scalars_that_start_at_zero_are_checked_away_from_it(tmp_path):
    task = f"{write(tmp_path, {'sgd.py': _STEP})}/sgd.py:step"
    with judge_of(task) as judge:
        assert judge.check(edited(_STEP, "0.9 * tl.load(m_ptr)", "tl.load(m_ptr) * 0.9")).correct
        for forgotten in ("0.9 * tl.load(m_ptr) + ", " + decay"):
            assert judge.check(edited(_STEP, forgotten, "")).failure.kind == "mismatch"
        assert "distinct_below=m_0" in judge.setup.task_source
    with pytest.raises(UsageError, match="indices up to 17"):
        judge_of(task, m_0=10)


_LEAKY = """\
from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Picked(NamedTuple):
    value: torch.Tensor
    twice: torch.Tensor


@triton.jit
def _pick(x_ptr, at_ptr, y_ptr, z_ptr, slope, shift):
    row = tl.program_id(0)
    x = tl.load(x_ptr + tl.load(at_ptr + row))
    tl.store(y_ptr + row, x * slope + shift)
    tl.store(z_ptr + row, x + x)


class Leaky(torch.nn.Module):
    def __init__(self, slope=0.5):
        super().__init__()
        self.slope = slope

    def forward(self, x, at, shift=2.0):
        y, z = x.new_empty(len(at)), x.new_empty(len(at))
        _pick[(len(at),)](x, at, y, z, self.slope, shift)
        return Picked(y, z)


if __name__ == "__main__":
    Leaky()(torch.randn(20).cuda(), torch.tensor([17, 2, 9]).cuda())
"""


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("leaky"), {"leaky.py": _LEAKY})
    with judge_of(f"{root}/leaky.py:Leaky") as judge:
        yield judge


@pytest.mark.slow
def test_indices_that_leave_out_zero_are_pointed_out(leaky, tested):
    verdict = leaky.check(edited(_LEAKY, "x + x", "2 * x"))
    assert verdict.correct
    assert "no_index_zero" in verdict.codes
    assert verdict.warnings[0].startswith("`at`")
    assert note(tested, "no_index_zero") is None


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("x * slope", "x * 0.5", "slope=0.375"),
        ("+ shift)", "+ 2.0)", "shift=1.5"),
        ("Picked(y, z)", "y, z", "returns (value=Tensor, twice=Tensor)"),
        (
            "value: torch.Tensor\n    twice",
            "twice: torch.Tensor\n    value",
            "returned (twice=Tensor, value=Tensor)",
        ),
    ],
)
@pytest.mark.slow
def test_what_other_callers_rely_on_is_checked(leaky, old, new, reason):
    assert reason in leaky.check(edited(_LEAKY, old, new)).failure.message


@pytest.mark.slow
def test_init_writes_a_folder_that_checks_and_the_users_tree_is_untouched(root, tmp_path):
    task = ["--task", "fast/ops.py:rms_norm", "--example", "try_it.py", "--shape", "x_0=500000"]
    assert flopsmith("init", tmp_path / "t", *task, cwd=root).returncode == 0
    done = flopsmith("check", "--task", tmp_path / "t", "--json")
    verdict = json.loads(done.stdout)
    assert verdict["correct"]
    assert [text for text in verdict["warnings"] if not text.startswith("Host time")] == []
    found = {str(p.relative_to(root.parent)) for p in root.rglob("*") if p.is_file()}
    assert found == PACKAGE.keys()
    again = flopsmith("init", tmp_path / "t")
    assert (again.returncode, "would be overwritten" in again.stderr) == (2, True)


@pytest.mark.parametrize(
    ("function", "script", "shape", "message"),
    [
        (":rms_norm", "import no_such_thing", {}, "bad.py needs the package 'no_such_thing'"),
        (":pick", PACKAGE["my lib/try_it.py"], {}, "never calls `pick`"),
        (":rms", "", {}, "no function `rms`, only rms_norm, pick"),
        (":rms_norm", PACKAGE["my lib/try_it.py"], {"n": 5}, "shapes are: x_0=6,x_1=40"),
    ],
)
@pytest.mark.slow
def test_a_bad_example_is_explained(tmp_path, function, script, shape, message):
    root = write(tmp_path, PACKAGE | {"my lib/bad.py": script}) / "my lib"
    with pytest.raises(UsageError, match=message):
        judge_of_package(root, function, "bad.py", **shape)
