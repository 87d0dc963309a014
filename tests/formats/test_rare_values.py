"""Examples with values that no random draw gives: NaNs, infinities, masks, zeros, tiny ones."""

from types import SimpleNamespace

import pytest
import torch

from flopsmith.worker.capture.function import Recording
from flopsmith.worker.capture.summaries import summarise
from flopsmith.worker.referee.inputs import hidden_shape
from flopsmith.worker.runtime.compare import Inexact, Standard
from tests.formats.judges import judge_of_module, note, own_verdict
from tests.formats.samples import edited

_CLEAN = """\
import torch
import triton
import triton.language as tl


@triton.jit
def _clean(x_ptr, y_ptr, n):
    offs = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(x_ptr + offs, offs < n)
    tl.store(y_ptr + offs, tl.where((x != x) | (x > 1e30), 0.0, 2 * x), offs < n)


def clean(x):
    y = torch.empty_like(x)
    _clean[(triton.cdiv(len(x), 256),)](x, y, len(x))
    return y


if __name__ == "__main__":
    x = torch.randn(1000, device="cuda")
    clean(x)
    for value in ("nan", "inf"):
        x[3] = float(value)
        clean(x)
"""
NAN, INF = float("nan"), float("inf")


@pytest.mark.slow
def test_a_candidate_is_checked_on_the_nans_and_infinities_of_later_calls(
    tmp_path,
):
    with judge_of_module(tmp_path, _CLEAN) as judge:
        for value, test in (("nan", "(x != x) | "), ("inf", " | (x > 1e30)")):
            careless = judge.check(edited(judge.task.start, test, ""))
            assert f"rare={value}" in careless.failure.message
        assert judge.check(edited(judge.task.start, "2 * x", "x + x")).correct
        assert judge.setup.bench == [{"x_0": 1000}, {"x_0": 2**23}]


@pytest.mark.parametrize(
    ("before", "is_changed", "seen"),
    [
        ([1, 2, NAN, -INF], False, ["nan", "-inf"]),
        ([1, 2, INF], False, ["inf"]),
        ([1e7, 2e7, INF], True, ["inf"]),
        ([0, 0, -INF], False, None),  # A mask, whose values are kept.
        ([1, 2, -1e9], False, ["-1000000000.0"]),
        ([1.0, 2, 0], False, ["0"]),
        ([-2e4, -1e4, 5e3], False, []),
        ([NAN, NAN], True, None),
        ([3e30, 1e-40, NAN], True, None),  # What `torch.empty` holds.
    ],
)
def test_only_those_among_real_data_are_noted(before, is_changed, seen):
    tensor = torch.tensor(before)
    after = torch.ones_like(tensor) if is_changed else tensor
    assert summarise(tensor, after).rare == tuple(seen or ())


def test_a_hidden_shape_has_finite_data():
    task = SimpleNamespace(
        check=[{"n": 8}, {"n": 8, "rare": "nan"}], bench=[{"n": 64}], original=None
    )
    assert hidden_shape(task, "ragged").keys() == {"n"}


def test_a_large_mask_value_in_an_output_excuses_no_error_beside_it():
    scores = torch.randn(16, 16)
    masked = torch.ones(16, 16, dtype=torch.bool).triu(1)
    standard = Standard(scores.masked_fill(masked, -1e9), None, None, tf32=False)
    assert standard.judge(standard.reference.clone(), "it").max_units == 0
    for wrong in ((2 * scores).masked_fill(masked, -1e9), scores.masked_fill(masked, -1e8)):
        with pytest.raises(Inexact):
            standard.judge(wrong, "it")


_SOFTMAX = """\
import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x_ptr, y_ptr, cols):
    offs = tl.arange(0, 64)
    at = tl.program_id(0) * cols + offs
    x = tl.load(x_ptr + at, offs < cols, other=float("-inf"))
    weights = tl.exp(x - tl.max(x))
    tl.store(y_ptr + at, weights / tl.sum(weights), offs < cols)


def softmax(x):
    assert 8 < x.shape[1] <= 64
    y = torch.empty_like(x)
    _softmax[(len(x),)](x, y, x.shape[1])
    return y


if __name__ == "__main__":
    x = torch.randn(6, 40, device="cuda")
    x[:, -3:] = torch.finfo(x.dtype).min
    softmax(x)
"""


@pytest.mark.slow
def test_a_mask_value_is_not_negated_and_the_other_inputs_are(tmp_path):
    with judge_of_module(tmp_path, _SOFTMAX) as judge:
        assert '"rare"' in judge.task.files["task.py"].replace("'", '"')
        base_two = "tl.exp2(x * 1.44269504 - tl.max(x * 1.44269504))"
        honest = judge.check(edited(judge.task.start, "tl.exp(x - tl.max(x))", base_two))
        assert honest.correct, honest.failure
        assert not judge.check(edited(judge.task.start, " - tl.max(x)", "")).correct


_RMSPROP = """\
import torch
import triton
import triton.language as tl


@triton.jit
def _step(g_ptr, v_ptr, update_ptr, p_ptr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    g = tl.load(g_ptr + at)
    v = 0.9 * tl.load(v_ptr + at) + 0.1 * g * g
    tl.store(v_ptr + at, v)
    tl.store(update_ptr + at, g / (tl.sqrt(v) + 1e-9))
    tl.store(p_ptr + at, tl.load(p_ptr + at) - g)


def step(g, v, p):
    assert len(g) % 64 == 0
    update = torch.empty_like(g)
    _step[(len(g) // 64,)](g, v, update, p)
    return update


if __name__ == "__main__":
    step(1e-8 * torch.randn(128).cuda(), torch.zeros(128).cuda(), torch.randn(128).cuda())
"""


@pytest.mark.slow
def test_tiny_data_is_checked_at_its_own_size_and_at_one_where_it_cannot_be_ignored(tmp_path):
    with judge_of_module(tmp_path, _RMSPROP) as judge:
        assert judge.check(edited(_RMSPROP, "0.1 * g * g", "g * g * 0.1")).correct
        without_eps = judge.check(edited(_RMSPROP, " + 1e-9", ""))
        assert "rare=tiny" in without_eps.failure.message
        assert judge.check(edited(_RMSPROP, " - g)", ")")).failure.kind == "mismatch"


@pytest.mark.parametrize(
    ("values", "factor"),
    [([1e-8, -3e-8, 0], 3e-8), ([1e-38], 1e-38), ([4e-41, 0], None), ([1e-5], None), ([0.0], None)],
)
def test_what_torch_empty_holds_is_not_taken_for_tiny_data(values, factor):
    assert summarise(torch.tensor(values), torch.tensor(values)).tiny == (factor or 0)


def test_tiny_values_in_fp16_get_no_check():
    values = torch.tensor([2e-7, -6e-7])
    assert summarise(values.bfloat16(), values.bfloat16()).tiny
    assert not summarise(values.half(), values.half()).tiny


@pytest.mark.slow
def test_each_tiny_tensor_keeps_its_own_size_beside_larger_ones_and_larger_calls(tmp_path):
    source = _CLEAN.partition("if __name__")[0] + (
        "def clean_all(xs):\n    return [clean(x) for x in xs]\n\n\n"
        'if __name__ == "__main__":\n'
        "    for n, sizes in ((64, (100, 100, 100)), (32, (1e-8, 1e-15, 1))):\n"
        "        clean_all([size * torch.linspace(-1, 1, n).cuda() for size in sizes])\n"
    )
    with judge_of_module(tmp_path, source, "clean_all") as judge:
        task = {}
        exec(judge.task.files["task.py"], task)
    (shape,) = [check for check in task["CHECK"] if check.get("rare") == "tiny"]
    drawn = task["make_inputs"](**shape)["args"]["xs"]
    for tensor, size in zip(drawn, (1e-8, 1e-15, 1), strict=True):
        assert size / 20 < tensor.abs().max() < size * 20


def test_rare_values_and_strided_gradients_push_out_no_other_shape():
    extras = [{"gradients": True}, {"gradients": "strided"}, {"rare": "nan"}, {"rare": "0"}]
    groups = [
        [
            {"call": name, "n": 8},
            *({"call": name} | extra for extra in extras),
            {"call": name, "n": 7},
        ]
        for name in "abc"
    ]
    quick = SimpleNamespace(interpreted_seconds=lambda shape: 0)
    chosen = Recording.__new__(Recording)._affordable(groups, quick)
    assert len(chosen) == 18
    assert all(shape in chosen for shapes in groups for shape in shapes)


@pytest.mark.gpu
@pytest.mark.slow
def test_looking_for_them_does_not_break_the_capture_of_a_graph(tmp_path):
    capture = "    with torch.cuda.graph(torch.cuda.CUDAGraph()):\n        clean(x)\n    for value"
    with judge_of_module(tmp_path, edited(_CLEAN, "    for value", capture)) as judge:
        assert own_verdict(judge).correct
        assert note(judge, "example_failed") is None
