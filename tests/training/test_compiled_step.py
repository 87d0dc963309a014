"""A winner's step as two ops, for the ways in which an `autograd.Function` may be written."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from flopsmith.worker.export.runtime.op_step import CompiledStep

pytestmark = pytest.mark.slow


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Winner", (torch.autograd.Function,), methods).apply


def saving(ctx, *tensors):
    ctx.save_for_backward(*tensors)


def saves_a_view(ctx, x, w):
    saving(ctx, x.view(-1)[8:], x[0], w)
    return x * x * w


def from_a_view(ctx, dy):
    rest, first, w = ctx.saved_tensors
    x = torch.cat([first, rest]).view(dy.shape)
    return 2 * x * w * dy, (x * x * dy).sum(0)


def on_the_context(ctx, x, w):
    ctx.slopes = 2 * x * w, x * x
    return x * x * w


def reads_a_value(ctx, x, w):
    saving(ctx, x / (top := x.max().item()), w)
    ctx.top = top
    return x * x * w


def from_a_value(ctx, dy):
    x, w = ctx.saved_tensors[0] * ctx.top, ctx.saved_tensors[1]
    return 2 * x * w * dy, (x * x * dy).sum(0)


def overwriting(ctx, dy):
    x, w = ctx.saved_tensors
    dw = (x * x * dy).sum(0)
    return dy.mul_(2 * x * w), dw


def cubic(x, w):
    return x * x * w


# Each with the plain PyTorch that it stands for, and whether its forward pass must run again.
WINNERS = {
    "saves_a_view": (function(saves_a_view, from_a_view), cubic, False),
    "on_the_context": (
        function(on_the_context, lambda ctx, dy: (ctx.slopes[0] * dy, (ctx.slopes[1] * dy).sum(0))),
        cubic,
        True,
    ),
    "reads_a_value": (function(reads_a_value, from_a_value), cubic, True),
    "overwrites_upstream": (
        function(lambda ctx, x, w: (saving(ctx, x, w), x * x * w)[1], overwriting),
        cubic,
        False,
    ),
    "hands_upstream_on": (
        function(lambda _, x, w: x + w, lambda _, dy: (dy, dy.sum(0))),
        torch.add,
        False,
    ),
    "among_operators": (lambda x, w: (x.t().exp() * w[:, None]).t(),) * 2 + (False,),
    "leaves_an_input_out": (lambda x, _: x.sin().sum(),) * 2 + (False,),
}


@pytest.mark.parametrize("name", WINNERS)
def test_interleaved_compiled_steps_have_the_gradients_of_plain_pytorch(name):
    (winner, plain, reruns), calls = WINNERS[name], []

    def outputs(inputs):
        calls.append(1)
        return [winner(*inputs), inputs[0] > 0]

    step = CompiledStep(
        f"tests::{name}", "(Tensor x, Tensor w) -> (Tensor, Tensor)", outputs, {"winner": 0}
    )
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: step.op(*given), fullgraph=True, backend="aot_eager")
    batches = [[torch.randn(size, requires_grad=True) for size in ((6, 8), 8)] for _ in range(3)]
    results = [compiled(*batch) for batch in batches]
    calls.clear()
    for batch, (y, mask) in zip(batches, results, strict=True):
        upstream = torch.randn_like(y)
        want = torch.autograd.grad(plain(*batch), batch, upstream, materialize_grads=True)
        got = torch.autograd.grad(y, batch, given := upstream.clone(), materialize_grads=True)
        assert_close((y, mask, got, given), (plain(*batch), batch[0] > 0, want, upstream))
    assert len(calls) == 3 * reruns
    gc.disable()
    try:
        y, _ = compiled(x := torch.randn(6, 8, requires_grad=True), batches[0][1])
        held = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
        del x, y
        assert [storage() for storage in held] == [None, None]
    finally:
        gc.enable()
