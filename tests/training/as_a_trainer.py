"""Trains with the exported `gated` op as its user would, without flopsmith.

Run as `python as_a_trainer.py MODULE DEVICE`. A failed assertion ends it.
"""

import gc
import importlib
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._functorch.config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

sys.modules["flopsmith"] = None
path, device = Path(sys.argv[1]), sys.argv[2]
sys.path.append(str(path.parent))
exported = importlib.import_module(path.stem)
original, backend = exported.ORIGINALS["run"], "inductor" if device == "cuda" else "aot_eager"
compile_whole = partial(torch.compile, fullgraph=True, backend=backend)
torch._functorch.config.donated_buffer = False  # As any retained graph needs when compiled.
launched = []
for name in ("forward_kernel", "backward_kernel"):
    getattr(exported, name).add_pre_run_hook(lambda *_, name=name, **__: launched.append(name[0]))


def inputs(frozen=()):
    shapes = [(40, 130), (40, 130), (130,)]
    return [
        torch.randn(shape, device=device, requires_grad=at not in frozen)
        for at, shape in enumerate(shapes)
    ]


def loss_of(run, x, skip, gain):
    y, h = run(x * 2, skip, gain)
    return (y * h).mean() + y.mean()


def gradients(loss, tensors):
    return torch.autograd.grad(loss, [tensor for tensor in tensors if tensor.requires_grad])


def launches_of(step, frozen=()):
    """Of its second call, after both calls have given the original's gradients."""
    torch.compiler.reset()
    for _ in range(2):
        tensors = inputs(frozen)
        launched.clear()
        assert_close(
            gradients(step(*tensors), tensors), gradients(loss_of(original, *tensors), tensors)
        )
    return "".join(launched)


def each_pass_runs_once():
    step = partial(loss_of, exported.run)
    for frozen in ([], [2], [0, 1]):
        assert launches_of(step, frozen) == "fb"
        assert launches_of(compile_whole(step), frozen) == "fb"


def checkpointing_runs_the_forward_pass_again():
    def step(*tensors):
        return checkpoint(loss_of, exported.run, *tensors, use_reentrant=False)

    assert launches_of(step) == launches_of(compile_whole(step)) == "ffb"


def autocast_keeps_the_winner_where_it_changes_no_result():
    def step(*tensors):
        with torch.autocast(device, torch.bfloat16):
            return loss_of(exported.run, *tensors)

    assert launches_of(step) == launches_of(compile_whole(step)) == "fb"


def forward_passes_may_come_first_and_a_graph_may_be_retained():
    for step in (partial(loss_of, exported.run), compile_whole(partial(loss_of, exported.run))):
        batches = [inputs(), inputs()]
        for loss, tensors in zip([step(*batch) for batch in batches], batches, strict=True):
            for _ in range(2):
                got = torch.autograd.grad(loss, tensors, retain_graph=True)
                assert_close(got, gradients(loss_of(original, *tensors), tensors))


def a_compiled_step_keeps_no_tensor():
    run, tensors = compile_whole(exported.run), inputs()
    y, h = run(*tensors)
    gradients(y.sum(), tensors)
    y, h = run(*(tensors := inputs()))  # Tracing may have kept the first call's.
    gradients(y.sum(), tensors)
    held = [weakref.ref(tensor.untyped_storage()) for tensor in (y, h, *tensors)]
    del y, h, tensors
    gc.collect()  # Triton's interpreter leaves cycles.
    assert not any(storage() is not None for storage in held)


def a_second_derivative_raises():
    for run in (exported.run, torch.compile(exported.run, fullgraph=True, backend="eager")):
        tensors = inputs()
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            torch.autograd.grad(run(*tensors)[0].sum(), tensors, create_graph=True)


def a_model_follows_the_originals_loss():
    def losses(run):
        torch.manual_seed(0)
        layer, (x, skip, gain) = torch.nn.Linear(130, 130, device=device), inputs([0, 1])
        optimizer, found = torch.optim.SGD([*layer.parameters(), gain], lr=0.01), []
        for _ in range(10):
            optimizer.zero_grad()
            (loss := run(layer(x), skip, gain)[0].square().mean()).backward()
            optimizer.step()
            found.append(loss.detach())
        return torch.stack(found)

    want = losses(original)
    assert want[-1] < 0.9 * want[0]
    assert_close(losses(compile_whole(exported.run)), want)


def a_step_replays_from_a_cuda_graph():
    step = partial(loss_of, exported.run)
    graphed = torch.cuda.make_graphed_callables(step, tuple(inputs()))
    for version in (graphed, torch.compile(step, fullgraph=True, mode="reduce-overhead")):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            tensors = inputs()
            launched.clear()
            got = [gradient.clone() for gradient in gradients(version(*tensors), tensors)]
            assert_close(got, list(gradients(loss_of(original, *tensors), tensors)))
        assert not launched


each_pass_runs_once()
checkpointing_runs_the_forward_pass_again()
autocast_keeps_the_winner_where_it_changes_no_result()
forward_passes_may_come_first_and_a_graph_may_be_retained()
a_compiled_step_keeps_no_tensor()
a_second_derivative_raises()
a_model_follows_the_originals_loss()
if device == "cuda":
    a_step_replays_from_a_cuda_graph()
print("all as expected")
