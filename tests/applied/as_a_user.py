"""Run by test_module.py, in a process that interprets Triton and cannot import flopsmith."""

import copy
import gc
import importlib
import inspect
import io
import pickle
import sys
import weakref
from unittest import mock

import pytest
import torch

sys.modules["flopsmith"] = None
decoder, trainer, decoding, training = map(
    importlib.import_module, ["decoder", "trainer", "decoding", "training"]
)


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    for kernels in (decoding, training):
        kernels.trust_this_machine("cpu")
        kernels.call_counts(reset=True)


def counts(kernels):
    found = kernels.call_counts(reset=True)
    return {name: (calls["winner"], calls["original"]) for name, calls in found.items()}


def pair(app, kernels):
    mine, theirs = app.build(), app.build()
    assert kernels.apply(mine[0]) is mine[0]
    return mine, theirs


def agree(app, mine, theirs, step=None):
    torch.testing.assert_close((step or app.step)(*mine), app.step(*theirs))
    torch.testing.assert_close(mine[1:], theirs[1:])
    torch.testing.assert_close(
        *([p.grad for p in built[0].parameters()] for built in (mine, theirs))
    )


def test_it_changes_one_model_once_and_can_be_undone():
    mine, theirs = pair(decoder, decoding)
    decoding.apply(mine[0])
    for _ in range(3):
        agree(decoder, mine, theirs)
    assert counts(decoding) == {"Mlp": (6, 0), "Memory": (3, 0)}
    torch.testing.assert_close(mine[0].state_dict(), theirs[0].state_dict(), rtol=0, atol=0)
    assert list(inspect.signature(mine[0].memory.forward).parameters) == ["x", "rows", "position"]
    decoding.undo(mine[0])
    agree(decoder, mine, theirs)
    assert counts(decoding) == {"Mlp": (0, 0), "Memory": (0, 0)}
    assert [set(vars(m)) for m in mine[0].modules()] == [set(vars(m)) for m in theirs[0].modules()]


def test_a_function_is_replaced_for_that_model_alone():
    before = dict(vars(trainer)), dict(trainer.GATES), trainer.gate.__code__, trainer.Mlp.forward
    mine, theirs = pair(trainer, training)
    agree(trainer, mine, theirs)
    assert counts(training) == {"gate": (2, 0)}
    assert before == (vars(trainer), trainer.GATES, trainer.gate.__code__, trainer.Mlp.forward)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(trainer.GATES, "sigmoid", lambda a, b, fast: a * b)
        agree(trainer, mine, theirs)
    assert counts(training) == {"gate": (0, 0)}


def test_copies_have_their_own_weights():
    mine, theirs = pair(decoder, decoding)
    agree(decoder, mine, theirs)
    copies = copy.deepcopy((mine, theirs))
    for model, *_ in copies:
        model.mlps[0].a.weight.data.neg_()
    agree(decoder, *copies)
    agree(decoder, mine, theirs)
    assert counts(decoding)["Mlp"] == (6, 0)
    torch.save(mine, file := io.BytesIO())
    assert b"decoding" not in file.getvalue()
    loaded = pickle.loads(pickle.dumps(mine))
    decoding.apply(loaded[0])
    agree(decoder, loaded, theirs)
    assert counts(decoding)["Mlp"] == (2, 0)
    storage = weakref.ref(loaded[0].mlps[0].a.weight.untyped_storage())
    del loaded
    gc.collect()
    assert storage() is None


def optimize(model):
    for weight in model.parameters():
        weight.grad = torch.full_like(weight, 0.1)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def halved(model):
    return {name: value / 2 for name, value in model.state_dict().items()}


CHANGES = [
    lambda model: model.load_state_dict(halved(model)),
    lambda model: model.load_state_dict(halved(model), assign=True),
    lambda model: model.mlps[1].b.weight.data.mul_(-3),
    lambda model: setattr(model.mlps[1].a.weight, "data", model.mlps[1].a.weight.data + 1),
    lambda model: model.half().float(),
    optimize,
]


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_are_prepared_once_and_again_when_they_change(compiled):
    mine, theirs = pair(decoder, decoding)
    step = torch.compile(decoder.step, fullgraph=True, backend="aot_eager") if compiled else None
    for change in CHANGES:
        change(mine[0]), change(theirs[0])
        agree(decoder, mine, theirs, step)
        decoding.CALLS.clear()
        agree(decoder, mine, theirs, step)
        assert decoding.CALLS == []
    assert counts(decoding)["Mlp"] == (4 * len(CHANGES), 0)


def test_a_graph_refreshes_prepared_weights_before_its_replay(monkeypatch):
    class Graph:
        def capture_end(self):
            pass

        def replay(self):
            replayed.append(held.clone())

    model, replayed, end = decoding.apply(decoder.build()[0]), [], Graph.capture_end
    mlp, graph, other = model.mlps[0], Graph(), Graph()
    with torch.no_grad():
        (held,) = decoding.REGIONS[0].winner._prepared.of(mlp.a.weight, mlp.b.weight)
        mlp.a.weight.zero_()
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "CUDAGraph", Graph)
            for name in ("is_initialized", "is_current_stream_capturing"):
                patch.setattr(torch.cuda, name, lambda: True)
            patch.setattr(decoding, "_is_capturing", lambda _: True)
            mlp(torch.ones(1, 32))
            graph.capture_end()
    graph.replay()
    mlp.b.weight.data.zero_()
    graph.replay()
    assert [[bool(half.any()) for half in one.split(48)] for one in replayed] == [[0, 1], [0, 0]]
    assert (type(other), Graph.capture_end) == (Graph, end)


def test_unverified_calls_run_the_original():
    mine, theirs = pair(decoder, decoding)
    x = torch.randn(1, 32)

    def falls_back(x):
        torch.testing.assert_close(mine[0].mlps[0](x), theirs[0].mlps[0](x), rtol=0, atol=0)
        assert counts(decoding)["Mlp"] == (0, 1)

    falls_back(x)  # With gradients.
    with torch.no_grad():
        falls_back(torch.randn(2, 1, 3, 32))
        with torch.autocast("cpu"):
            falls_back(x)
        with mine[0].mlps[0].a.register_forward_hook(lambda *_: None):
            falls_back(x)
        with mock.patch.dict(decoding.VERIFIED, machines=[]), pytest.warns(match="not verified"):
            falls_back(x)
        mine[0].double(), theirs[0].double()
        falls_back(x.double())
    with pytest.warns(match="This model has no") as caught:
        decoding.apply(torch.nn.Linear(2, 2))
    assert len(caught) == 2
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not a tuple"):
        decoding.apply(mine)


def test_inductor_leaves_the_cache_in_place():
    mine, theirs = pair(decoder, decoding)
    step = torch.compile(decoder.step, fullgraph=True)
    decoding.WORKSPACE.clear()
    agree(decoder, mine, theirs, step)
    decoding.ADDRESSES.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(decoder, mine, theirs, step)
    assert [mine[2].data_ptr()] == decoding.ADDRESSES
    assert counts(decoding) == {"Mlp": (4, 0), "Memory": (2, 0)}


def test_a_compiled_model_trains_and_notices_apply_and_undo():
    mine, theirs = trainer.build(), trainer.build()
    mine[0].compile(fullgraph=True, backend="aot_eager")
    for change, calls in ((training.undo, 0), (training.apply, 2), (training.undo, 0)):
        change(mine[0])
        agree(trainer, mine, theirs)
        assert counts(training)["gate"][0] == calls
