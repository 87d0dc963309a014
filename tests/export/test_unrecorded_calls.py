"""Compiled calls that behave unlike the recorded ones give the original's result, or raise."""

import inspect
import itertools

import pytest
import torch
from torch.testing import assert_close

from flopsmith.worker.export.runtime import unrecorded_calls
from flopsmith.worker.export.runtime.op_arguments import (
    RecordedTensor,
    Returned,
    from_op_inputs,
    op_inputs,
)
from flopsmith.worker.export.runtime.op_dispatch import dispatch
from flopsmith.worker.export.runtime.op_launches import VERIFIED, this_machine
from flopsmith.worker.export.runtime.op_registration import ExportedFunction, ExportedOp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

MATRIX = RecordedTensor(torch.float32, (4, 6), (6, 1))
OUTPUT = Returned(0)
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def on_a_verified_machine(monkeypatch):
    machine = {**this_machine(torch.device("cpu")), "shapes": ("CHECK",)}
    monkeypatch.setitem(VERIFIED, "machines", [machine])
    monkeypatch.setitem(VERIFIED, "calls", {})
    torch.compiler.reset()


def exported(
    original, recorded, mutates=(), returns=OUTPUT, gradients="none", is_random=False, winner=None
):
    """`original(x, other)` as a module would hold it, recorded with `other=recorded`."""

    def body(): ...

    kinds = {"x": torch.Tensor, "other": torch.Tensor if recorded is MATRIX else type(recorded)}
    plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
    body.__signature__ = inspect.Signature(
        [inspect.Parameter(name, plain, annotation=kind) for name, kind in kinds.items()],
        return_annotation=None if returns.is_argument else torch.Tensor,
    )
    name, function = (
        f"flopsmith::unrecorded_{next(_numbers)}",
        ExportedFunction(winner or original, original),
    )
    VERIFIED["calls"][name] = [{"shapes": "CHECK", "arguments": {"x": MATRIX, "other": recorded}}]
    ExportedOp(name, function, mutates, returns, gradients, True, False, is_random).register(body)
    return lambda x, other: dispatch(function, {"x": x, "other": other}, lambda: original(x, other))


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def scale_contiguous(x, other):
    return x.contiguous().mul_(other)


def step(x, other):
    y = x + 1
    if other:
        x.copy_(y)
    return y


def dropout(x, other):
    return x * (torch.rand_like(x) > other) if other else x * 1


@pytest.mark.slow
def test_a_copy_is_not_taken_for_the_argument():
    scale = compiled(exported(scale_contiguous, 2.0, ("x",), Returned(0, is_argument=True)))
    assert_close(scale(torch.ones(3, 6), 2.0), torch.full((3, 6), 2.0))
    with pytest.raises(RuntimeError, match="change `x` in place and return it"):
        scale(torch.ones(4, 12)[:, :6], 2.0)


def test_only_a_verified_call_goes_through_the_winners_op():
    ran = []

    def scale(x, other):
        return x * other

    function = exported(scale, 2.0, winner=lambda x, other: ran.append(1) or scale(x, other))
    x, unaligned = torch.ones(4, 6), torch.ones(25)[1:].view(4, 6)
    others = [(x, 3.0), (x, 2), (x, True), (x, x), (x[:3], 2.0), (x.double(), 2.0)]
    for call in (*others, (torch.ones(6, 4).T, 2.0), (unaligned, 2.0)):
        assert_close(function(*call), scale(*call))
    assert not ran
    assert_close(function(x, 2.0), 2 * x)
    assert ran


def test_nested_arguments_pass_through_a_flat_schema():
    recorded, x = {"a": [MATRIX, 1], "b": {"mode": "sum", "eps": 0.5}}, torch.ones(1)
    call = {"b": {"eps": 0.1, "mode": "sum"}, "a": [x, 7]}
    assert op_inputs(recorded, call) == [x, 7, 0.1]
    assert from_op_inputs(recorded, [x, 7, 0.1]) == call
    for other in ([x], [x, 7, 8], [7, x], x, {0: x, 1: 7}, None):
        assert op_inputs(recorded, call | {"a": other}) is None
    for other in ({"eps": 0.1}, {"eps": 0.1, "mode": "max"}, {"eps": 1, "mode": "sum"}):
        assert op_inputs(recorded, call | {"b": other}) is None


@pytest.mark.parametrize(
    "result", [(torch.ones(1),) * 2, (torch.ones(1),), torch.ones(2), (1, None)]
)
def test_a_result_with_other_parts_raises(result):
    with pytest.raises(RuntimeError, match="other parts"):
        unrecorded_calls.require_result((OUTPUT, None), result, [], [])


@pytest.mark.slow
def test_another_value_of_a_flag_gets_the_original():
    x = torch.zeros(4, 6)
    compiled(exported(step, 0))(x, 1)
    assert_close(x, torch.ones(4, 6))


@pytest.mark.slow
def test_a_write_that_no_recorded_call_makes_raises():
    function = compiled(exported(step, 0.0))
    function(torch.full((3, 1), torch.nan).expand(3, 6), 0.0)
    with pytest.raises(RuntimeError, match="changes `x` in place"):
        function(torch.zeros(3, 6), 0.5)


@pytest.mark.slow
def test_a_view_of_a_changed_argument_raises_and_a_slice_beside_it_does_not():
    function = exported(lambda x, other: x.add_(1) + other, MATRIX, ("x",))
    both = compiled(lambda x: function(x[:, :6], x[:, 6:]))
    assert_close(both(torch.zeros(4, 12)), torch.ones(4, 6))
    with pytest.raises(RuntimeError, match="shares memory with `other`"):
        compiled(lambda x: function(x, x.view(4, 6)))(torch.zeros(4, 6))


def test_no_overlap_is_missed():
    memory = torch.arange(48).view(2, 4, 6)
    parts = (slice(None), slice(2), slice(1, 3), slice(2, None), slice(1, None, 2))
    views = [memory[:, rows, columns] for rows in parts for columns in parts]
    for first, second in itertools.product([*views, memory[1], memory[0].T], repeat=2):
        shared = set(first.flatten().tolist()) & set(second.flatten().tolist())
        assert unrecorded_calls.overlap(first, second) or not shared


@pytest.mark.slow
@pytest.mark.parametrize("gradients", ["original", "reference"])
def test_a_random_function_has_the_gradients_of_its_own_draw(gradients):
    x = torch.ones(4, 6, requires_grad=True)
    y = compiled(exported(dropout, 0.5, gradients=gradients, is_random=True))(x, 0.5)
    y.sum().backward()
    assert_close(x.grad, y.detach())


@pytest.mark.slow
@pytest.mark.parametrize("gradients", ["original", "reference"])
def test_a_draw_that_no_recorded_call_makes_raises(gradients):
    function = compiled(exported(dropout, 0.0, gradients=gradients))
    with pytest.raises(RuntimeError, match="draws random numbers"):
        function(torch.ones(4, 6, requires_grad=True), 0.5).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 5], ids=["winner", "original"])
def test_two_calls_of_a_random_function_are_not_merged(rows):
    function, weight = exported(dropout, 0.5, is_random=True), torch.ones(6, requires_grad=True)
    twice = compiled(lambda x: (function(x, 0.5) * weight, function(x, 0.5) * weight))
    assert not torch.equal(*twice(torch.ones(rows, 6)))


def test_a_seed_from_the_host_is_not_captured(monkeypatch):
    monkeypatch.setattr(unrecorded_calls, "_is_captured", lambda inputs: True)
    with pytest.raises(RuntimeError, match="CUDA graph would repeat"):
        exported(dropout, 0.5, is_random=True)(torch.ones(4, 6), 0.5)
