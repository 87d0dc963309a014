"""From a module's or a function's calls to its task and its binding."""

import copy
import json
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from flopsmith.protocol.model import Setting, only_calls_original, region_in
from flopsmith.worker.model.region_call import Unfit, as_under
from flopsmith.worker.runtime.objects import Unsupported, rebuild, take_apart


def test_an_object_graph_comes_back_with_its_sharing(zoo):
    block, loop = zoo.Block(zoo.Config()), []
    loop.append(loop)
    odd = SimpleNamespace(a=OrderedDict({(1, 2): {3}}), b=slice(1, None), c=float("-inf"), d=loop)
    given = {"block": block, "again": block.layers, "odd": odd, "pair": zoo.Attended(1, [], None)}
    skeleton, tensors = take_apart(given)
    made = rebuild(json.loads(json.dumps(skeleton, allow_nan=False)), tensors)
    x, mlp = torch.randn(3, 16), made["again"][1]
    assert torch.equal(made["block"](x), block(x))
    assert made["block"] is not block
    assert made["again"] is made["block"].layers
    assert mlp.down.weight is mlp.up.weight is tensors["block.layers.1.up.weight"]
    assert (mlp.config, made["pair"]) == (zoo.Config(), given["pair"])
    assert (made["odd"].a, made["odd"].b, made["odd"].c) == (odd.a, odd.b, odd.c)
    assert made["odd"].d[0] is made["odd"].d
    with pytest.raises(Unsupported, match=r"`m\.act` needs .*lambda"):
        take_apart({"m": zoo.WithLambda()})


def test_a_block_of_the_apps_own_file(zoo, region_of):
    block, x = zoo.Block(zoo.Config()).eval(), torch.randn(4, 16, 16)
    region = region_of((block, (x,), {}))
    assert region.binding.NAMES == [
        "x",
        "layers_0_weight",
        "layers_0_bias",
        "up_weight",
        "down_bias",
    ]
    assert region.binding.NAMES[1:] == region.task.WEIGHTS
    assert region.task.BENCH == [{"batch": 4, "length": 16}]
    assert not hasattr(region.app, "IMPORTS")
    assert "h = h * x" in region.files["task.py"]
    assert "h + 1" not in region.files["task.py"]
    assert "GAIN = 1.5" in region.files["task.py"]
    for given in (x, torch.randn(1, 7, 16)):
        assert torch.equal(region(block, given), block(given))
    assert region.uses == 2
    assert region.binding.fits(block)


@pytest.mark.parametrize(
    ("most_bytes", "timed", "ranges", "share"),
    [
        (4096, {"batch": 2, "length": 16}, {"batch": "1..2", "length": "2..16"}, 0.5),
        (1024, {"batch": 1, "length": 8}, {"batch": 1, "length": "2..8"}, 0.125),
    ],
)
def test_a_call_too_large_to_judge_is_timed_smaller_and_served_whole(
    zoo, region_of, monkeypatch, most_bytes, timed, ranges, share
):
    monkeypatch.setattr("flopsmith.worker.model.region_task._MOST_TIMED_BYTES", most_bytes)
    block, x = zoo.Block(zoo.Config()).eval(), torch.randn(4, 16, 16)
    region = region_of((block, (x,), {}))
    assert ([timed], [ranges]) == (region.task.BENCH, region.task.RANGES)
    assert {"batch": 4, "length": 2, "varied": True} in region.task.CHECK
    assert region_in(region.files["task.py"]).timed_share == share
    assert torch.equal(region(block, x), block(x))
    assert region.uses == 1


class Adapter(nn.Linear):
    pass


def hooked(module):
    module.register_forward_hook(lambda *_: None)


CHANGES = {
    "a hook": lambda mlp: hooked(mlp.up),
    "a wrapped layer": lambda mlp: setattr(mlp, "up", nn.Sequential(mlp.up)),
    "a subclass": lambda mlp: setattr(mlp.down, "__class__", Adapter),
    "a patched forward": lambda mlp: setattr(mlp.up, "forward", lambda x: x),
    "a parametrisation": lambda mlp: nn.utils.parametrizations.weight_norm(mlp.up),
    "untied weights": lambda mlp: setattr(mlp.up, "weight", nn.Parameter(mlp.up.weight.clone())),
    "a new bias": lambda mlp: setattr(mlp.up, "bias", mlp.down.bias),
    "no bias": lambda mlp: setattr(mlp.down, "bias", None),
    "another activation": lambda mlp: setattr(mlp, "act", torch.relu),
    "its setting": lambda mlp: mlp.act.keywords.update(approximate="none"),
    "an enum": lambda mlp: setattr(mlp.config, "style", type(mlp.config.style).PLAIN),
    "dropout": lambda mlp: setattr(mlp.config, "dropout", 0.1),
    "training": lambda mlp: mlp.train(),
    "a dtype": lambda mlp: mlp.double(),
    "a device": lambda mlp: mlp.to("meta"),
    "a layout": lambda mlp: setattr(mlp.up.weight, "data", mlp.up.weight.data.t()),
}


def test_the_guard_admits_only_what_was_verified(zoo, region_of, monkeypatch):
    mlp, x = zoo.Mlp(zoo.Config()).eval(), torch.randn(4, 200, 16)
    region = region_of((mlp, (x,), {}))
    for what, change in CHANGES.items():
        changed = copy.deepcopy(mlp)
        assert region.takes(changed, x), what
        change(changed)
        assert not region.takes(changed, x), what
    others = [torch.randn(5, 9, 16), torch.randn(4, 201, 16), x[0], x.half(), x[:, ::2], x[:0]]
    assert not any(region.takes(mlp, other) for other in others)
    assert not region.takes(mlp, x, 1.0)
    assert not region.takes(mlp, x, shift=torch.zeros(()))
    for context in (torch.enable_grad, lambda: torch.autocast("cpu")):
        with context():
            assert not region.takes(mlp, x)
    mlp.config.label, mlp.spare = "changed", None
    assert region.takes(mlp, x=x, shift=0.0)
    monkeypatch.setattr(zoo, "GAIN", 2.0)
    assert torch.equal(region(mlp, x), mlp(x))
    assert region.uses == 0
    assert not region.binding.fits(type("Mlp2", (zoo.Mlp,), {})(zoo.Config()))
    monkeypatch.setattr(zoo.Mlp, "forward", zoo.WithTable.forward)
    assert not region.binding.fits(mlp)


def cache_of(zoo, length, static=True):
    return [
        zoo.Slot(torch.randn(1, length, 16), torch.tensor(9) if static else None) for _ in "abc"
    ]


@pytest.mark.parametrize("static", [True, False])
def test_layers_share_a_region_and_keep_their_own_state(zoo, region_of, static):
    layers, x = [zoo.Attention(at) for at in range(3)], torch.randn(1, 1, 16)
    cache = cache_of(zoo, 40, static)
    theirs = copy.deepcopy(cache)

    def mask(step):
        return (torch.arange(40 if static else 41 + step) <= 9 + step).view(1, 1, -1)

    region = region_of(*[(layer, (x, cache), {"mask": mask(0)}) for layer in layers])
    assert region.served == [0, 1, 2]
    assert (["position", "keys"] if static else []) == region.binding.MUTATED
    for step in range(3):
        for layer in layers:
            got, want = region(layer, x, cache, mask=mask(step)), layer(x, theirs, mask=mask(step))
            assert type(got) is zoo.Attended
            assert got.cache is cache
            assert torch.equal(got.out, want.out)
    assert region.uses == 9
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache, theirs, strict=True))
    assert not region.takes(zoo.Attention(3), x, [*cache, cache[0]], mask=mask(3))
    assert not region.takes(layers[0], x, cache)
    cache[0].device = torch.device("cpu", 0)
    assert region.takes(layers[0], x, cache, mask=mask(3))
    cache[0].device = torch.device("meta")
    assert region.takes(layers[0], x, cache, mask=mask(3)) != static
    for shape in region.task.CHECK * 10:
        inputs = dict(zip(region.binding.NAMES, region.task.make_inputs(**shape), strict=True))
        assert inputs["mask"].any()
        region.task.reference(*inputs.values())
    inputs = dict(zip(region.binding.NAMES, region.task.make_inputs(40), strict=True))
    assert torch.equal(inputs["mask"], mask(0))


def test_an_index_that_enters_the_arithmetic_is_not_shared(zoo, region_of):
    x, cache = torch.randn(1, 1, 16), cache_of(zoo, 40)
    layers = [zoo.DeeperIsSmaller(at) for at in (0, 1, 0)]
    region = region_of(*[(layer, (x, cache), {}) for layer in layers])
    assert region.served == [0, 2]
    assert not region.takes(layers[1], x, cache)


def test_a_python_counter_is_kept_up_while_it_changes_nothing(zoo, region_of):
    mine, theirs, x = zoo.Window(), zoo.Window(), torch.randn(3, 16)
    region = region_of((mine, (x,), {}))
    assert all(torch.equal(region(mine, x), theirs(x)) for _ in range(6))
    assert (region.uses, mine.seen) == (3, 9)


def test_a_branch_that_the_data_decides_is_shown(zoo, region_of):
    region = region_of((zoo.Picking(nn.Identity()), (torch.randn(3, 16),), {}))
    assert "x.clamp(-1000, 1000)" in region.files["task.py"]


def test_a_large_cache_is_left_as_it_was(zoo, region_of):
    cache = cache_of(zoo, 5000)
    before = cache[0].keys.clone()
    region_of((zoo.Attention(0), (torch.randn(1, 3, 16), cache), {}))
    assert torch.equal(cache[0].keys, before)
    assert cache[0].position == 9


def test_a_loss_in_training(zoo, region_of):
    logits, labels = torch.randn(4, 50, 50, requires_grad=True), torch.randint(7, (4, 50))
    with torch.enable_grad():
        region = region_of((zoo.shifted_loss, (logits, labels), {}))
        losses = region(zoo.shifted_loss, logits, labels), zoo.shifted_loss(logits, labels)
        assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in losses))
        drawn_logits, drawn = region.task.make_inputs(3, 133, varied=True)
    assert (region.uses, region.task.TIMED_MODE) == (1, "training")
    assert drawn_logits.shape == (3, 133, 50)
    assert drawn_logits.requires_grad
    assert (drawn.min(), drawn.max()) == (-100, 49)
    assert not region.takes(zoo.shifted_loss, logits, labels, smoothing=0.1)


def test_strides_steps_and_the_layout_of_a_result(zoo, region_of):
    def inputs(length):
        return torch.randn(2, length, 24)[..., :8], torch.rand(1, length, 1).expand(2, -1, 8)

    region = region_of((zoo.in_chunks, inputs(160), {}))
    made = region.task.make_inputs(batch=2, length=32)
    assert [one.stride() for one in made] == [one.stride() for one in inputs(32)]
    assert region.takes(zoo.in_chunks, *made)
    assert not region.takes(zoo.in_chunks, *inputs(40))
    want = zoo.in_chunks(*made)
    got = region.binding.call(lambda *_: want.contiguous(), zoo.in_chunks, *made)
    assert got.stride() == want.stride()
    assert torch.equal(got, want)


def test_autocast_is_part_of_the_region(zoo, region_of):
    mlp, x = zoo.Mlp(zoo.Config()), torch.randn(5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        region = region_of((mlp, (x,), {}))
        assert torch.equal(region(mlp, x), mlp(x))
    assert region.uses == 1
    assert not region.takes(mlp, x)


def test_tensors_without_values_give_the_same_interface(zoo, region_of):
    with torch.device("meta"):
        layer, x, cache = zoo.Attention(0), torch.randn(1, 1, 16), cache_of(zoo, 40)
        call = layer, (x, cache), {"mask": torch.ones(1, 1, 40, dtype=torch.bool)}
    with torch.device("cpu"):
        region = region_of(call)
    assert region.binding.NAMES == ["x", "position", "keys", "mask", "qk_weight", "qk_bias"]
    assert region.task.BENCH == [{"cache_length": 40}]


@pytest.mark.slow
def test_dynamo_traces_a_binding_whole(zoo, region_of):
    layer, x, cache = zoo.Attention(1), torch.randn(1, 1, 16), cache_of(zoo, 40, static=False)
    region = region_of(*[(one, (x, cache), {}) for one in (zoo.Attention(0), layer)])

    def step(x):
        def run(x, keys, weight, bias):
            return x + 1, torch.cat([keys, x], 1)

        return region.binding.call(run, zoo.Attention.forward, layer, x, cache).out

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert all(torch.equal(compiled(x), x + 1) for _ in range(3))
    assert [slot.keys.shape[1] for slot in cache] == [40, 43, 40]


def with_hook(zoo):
    hooked((mlp := zoo.Mlp(zoo.Config())).up)
    return mlp


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda zoo: zoo.Mlp(zoo.Config(dropout=0.1)), "draws random numbers"),
        (lambda zoo: zoo.Counting(), "counts in Python, in `self.calls`"),
        (lambda zoo: zoo.Window(every=7777), "counts in Python, in `self.seen`"),
        (lambda zoo: zoo.Picking(nn.Linear(16, 16)), "did not use `self.other.bias`"),
        (lambda zoo: zoo.WithTable(), "a tensor that is in none of its arguments"),
        (lambda zoo: zoo.WithLambda(), "`self.act` needs .*lambda"),
        (with_hook, "`self.up` has hooks"),
        (lambda zoo: nn.Identity(), "computes no tensor"),
    ],
)
def test_what_cannot_be_a_task_says_why(zoo, region_of, make, reason):
    with pytest.raises(Unfit, match=reason):
        region_of((make(zoo), (torch.randn(3, 16),), {}))


def test_an_eager_step_can_be_told_that_it_is_compiled_or_captured():
    with as_under(Setting()):
        assert not torch.compiler.is_compiling()
    with as_under(Setting("compiled", "captured")):
        assert torch.compiler.is_compiling()
        assert torch.cuda.is_current_stream_capturing()
    assert not torch.compiler.is_compiling()


def test_only_the_start_as_written_is_taken_for_the_reference(zoo, region_of):
    region = region_of((zoo.Mlp(zoo.Config()), (torch.randn(3, 16),), {}))
    start, names = region.files["kernel.py"], region.binding.NAMES
    assert only_calls_original(start, names)
    assert not only_calls_original(start.replace("original(x", "original(x.abs()"), names)


def test_draws_have_what_one_call_lacked_by_chance(zoo, region_of):
    x, cache = torch.randn(1, 30, 16), cache_of(zoo, 40)
    region = region_of((zoo.Attention(0), (x, cache), {"mask": torch.ones(1, 30, 40).bool()}))
    mask = region.task.make_inputs(cache_length=99, length=60)[region.binding.NAMES.index("mask")]
    assert not mask.any(-1).all()
    region = region_of((zoo.Tokens(), (torch.arange(9)[None],), {}))
    assert region.task.make_inputs(length=133)[0].unique().tolist() == list(range(10))
