import math
from types import SimpleNamespace

import pytest
import torch

from flopsmith.agents.feedback.root_cause import root_cause
from flopsmith.protocol.failures import Refused
from flopsmith.worker.referee.checked_call import fresh_inputs
from flopsmith.worker.referee.inputs import hidden_shape
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.referee.tf32 import to_tf32
from flopsmith.worker.runtime import compare
from flopsmith.worker.runtime.compare import Standard
from flopsmith.worker.task import Task


def standard(exact, dtype, reference=None, tf32=False):
    return Standard((exact if reference is None else reference).to(dtype), exact, None, tf32)


def ones(count=4096):
    return torch.ones(count, dtype=torch.float64)


@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7), (torch.float32, 2**-21)]
)
def test_one_element_may_be_three_units_off(dtype, unit):
    got = ones().to(dtype)
    got[7] += 3 * unit
    assert standard(ones(), dtype).judge(got, "it").max_units == 3
    got[7] += unit
    with pytest.raises(Refused, match=r"4 units in max norm.*1 of 4096.*\[7\]"):
        standard(ones(), dtype).judge(got, "it")


def test_a_small_error_everywhere_fails_in_l2():
    with pytest.raises(Refused, match=r"1 units in max norm and 3\.33 in L2"):
        standard(ones(), torch.float16).judge((ones() + 2**-10).half(), "it")


def test_a_sloppy_reference_widens_the_unit():
    held_to = standard(ones(), torch.float32, reference=ones() + 0.01)
    assert held_to.judge((ones() - 0.029).float(), "it").max_units == pytest.approx(2.9, 0.01)
    with pytest.raises(Refused):
        held_to.judge((ones() - 0.031).float(), "it")


def test_tiny_outputs_are_held_to_their_own_scale():
    with pytest.raises(Refused):
        standard(ones() * 1e-4, torch.float16).judge((ones() * 5e-5).half(), "it")


def test_tf32_is_allowed_only_where_the_task_says_so():
    got = (ones() + 2**-11).float()
    assert standard(ones(), torch.float32, tf32=True).judge(got, "it").max_units < 1
    with pytest.raises(Refused):
        standard(ones(), torch.float32).judge(got, "it")


@pytest.mark.parametrize("wrong", [math.inf, math.nan, 1.0])
def test_non_finite_values_match_exactly(wrong):
    exact = torch.tensor([1.0, -math.inf, math.nan], dtype=torch.float64)
    held_to = standard(exact, torch.float32)
    assert held_to.judge(exact.float(), "it").max_units == 0
    with pytest.raises(Refused, match="NaN or infinity"):
        held_to.judge(torch.tensor([1.0, wrong, math.nan]), "it")


def test_chunks_give_the_same_answer(monkeypatch):
    exact = torch.linspace(-3, 9, 1000, dtype=torch.float64)
    got = exact.half()
    got[-1] += 2**-6
    whole = standard(exact, torch.float16).judge(got, "it")
    monkeypatch.setattr(compare, "_CHUNK", 64)
    chunked = standard(exact, torch.float16).judge(got, "it")
    assert (chunked.max_units, chunked.l2_units) == pytest.approx((whole.max_units, whole.l2_units))
    assert whole.max_units > 1


def task_with(reference=None, bench=(), check=()):
    return Task(reference, None, list(bench), list(check), names=["x"])


def test_a_cast_to_fp32_does_not_spoil_the_float64_run():
    x = torch.tensor([1.0, 2**-30])
    expected = expect(task_with(lambda x: x.float().sum()), (x,))
    assert expected.standards[0].exact == 1 + 2**-30


def test_a_task_that_seeds_itself_still_gets_new_values():
    def make_inputs(n):
        torch.manual_seed(0)
        return (torch.rand(n),)

    task = Task(torch.relu, make_inputs, [{"n": 64}], [{"n": 64}], ["x"])
    case = SimpleNamespace(shape={"n": 64})
    assert not torch.equal(*fresh_inputs(task, case, "cpu"), *fresh_inputs(task, case, "cpu"))


def test_hidden_shapes_keep_what_all_shapes_share():
    task = task_with(
        bench=[{"rows": 4096, "k": 8192, "width": 128, "causal": True}],
        check=[
            {"rows": 3, "k": 128, "width": 128, "causal": True},
            {"rows": 70, "k": 384, "width": 128, "causal": True},
        ],
    )
    shapes = [hidden_shape(task, kind) for kind in ("ragged", "aligned") for _ in range(40)]
    assert all(s["k"] % 128 == 0 and s["width"] == 128 and s["causal"] is True for s in shapes)
    assert all(0 < s["rows"] <= 280 and s["k"] <= 512 for s in shapes)
    assert len({s["rows"] for s in shapes}) > 10


def test_a_result_that_is_close_is_told_from_a_wrong_one():
    source = "x = tl.load(p)\nacc = tl.zeros([4], tl.float16)"

    def advice(error):
        with pytest.raises(Refused) as refused:
            standard(ones(), torch.float32).judge((ones() + error).float(), "the gradient of `g`")
        return refused.value.message, root_cause(refused.value.failure, source, "").fix

    message, fix = advice(2**-13)
    assert message.endswith("its relative L2 error is 1.2e-04, and 4.3e-07 is allowed.")
    assert ("lost precision" in fix, "accumulator" in fix, "no mask" in fix) == (True, True, False)
    message, fix = advice(0.5)
    assert "close" not in message
    assert ("lost precision" in fix, "no mask" in fix) == (False, True)


def test_with_no_gpu_a_kernel_may_round_to_tf32_as_the_cards_reference_would(monkeypatch):
    def peaked(q, k):
        return (q @ k.T).softmax(-1)

    def expected(tf32):
        return expect(Task(peaked, None, [], [], ["q", "k"], tf32=tf32), (q, k))

    monkeypatch.setattr("flopsmith.worker.referee.oracle.has_gpu", lambda: False)
    torch.manual_seed(0)
    q, k = 4 * torch.randn(2, 256, 64)
    rounded = peaked(to_tf32(q), to_tf32(k))
    assert expected(tf32=True).judge([rounded]).max_units == pytest.approx(1)
    for tf32, got in ((False, rounded), (True, peaked(q.bfloat16().float(), k.bfloat16().float()))):
        with pytest.raises(Refused):
            expected(tf32).judge([got])
