"""Uses a patched file beside its original, as their owner would, without flopsmith.

Run as `python training.py DEVICE CASE=FOLDER...`. A folder has `before.py` and the patched
`original.py`. It prints, as JSON, the traceback or null of each scenario of those cases.
"""

import importlib.util
import json
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import triton
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

SCENARIOS = {}
MODULES = ("RMSNorm", "Block", "Head", "Inherits")


def on(case):
    def register(scenario):
        SCENARIOS[scenario.__name__] = case, scenario
        return scenario

    return register


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def launches(call):
    """The names of the kernels that it launches."""
    names, real = [], triton.KernelInterface.__getitem__

    def launcher(kernel, grid):
        names.append(kernel.fn.__name__)
        return real(kernel, grid)

    with patch.object(triton.KernelInterface, "__getitem__", launcher):
        call()
    return names


def gradients(result, leaves):
    outputs = [output for output in tree_leaves(result) if isinstance(output, torch.Tensor)]
    return torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)


def alike(old, new, use):
    """`use(file)` gives the same for both, from the same random numbers."""
    results = []
    for file in (old, new):
        torch.manual_seed(0)
        results.append(use(file))
    assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


def trained(model, x=None):
    x = leaf(3, 8) if x is None else x
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    learning |= {"x": x} if x.requires_grad else {}
    return dict(zip(learning, gradients(model(x), list(learning.values())), strict=True))


def compiled(function):
    torch.compiler.reset()
    backend = "inductor" if torch.empty(0).is_cuda else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend)


@on("inference")
def every_parameter_of_a_larger_model_learns(old, new):
    def model(file):
        layers = [layer for name in MODULES for layer in (nn.Linear(8, 8), getattr(file, name)(8))]
        return nn.Sequential(*layers)

    alike(old, new, lambda file: trained(model(file), torch.randn(3, 8)))
    model(new).load_state_dict(model(old).state_dict())


@on("inference")
def inference_runs_the_winner(old, new):
    x, w = torch.randn(3, 8), torch.randn(8)

    def calls(file):
        modules = [getattr(file, name)(8).eval() for name in MODULES]
        functions = [file.by_global, file.closure, lambda x: file.parts(x, gain=w)]
        return [*modules, *functions, lambda x: (file.scale_(y := x.clone(), w), y)]

    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert all(launches(lambda call=call: call(x)) for call in calls(new))
            alike(old, new, lambda file: [call(x) for call in calls(file)])


@on("inference")
def so_does_a_call_in_which_nothing_needs_a_gradient(old, new):
    x = torch.randn(3, 8)
    assert launches(lambda: new.parts(x, gain=x[0]))
    assert launches(lambda: new.RMSNorm(8).requires_grad_(False)(x))


@on("inference")
def a_frozen_module_passes_gradients_on(old, new):
    for name in MODULES:
        alike(
            old, new, lambda file, name=name: trained(getattr(file, name)(8).requires_grad_(False))
        )


@on("inference")
def a_frozen_block_lets_its_submodule_learn(old, new):
    def use(file):
        block = file.Block(8)
        block.proj.requires_grad_(False)
        return trained(block, torch.randn(3, 8))

    alike(old, new, use)


@on("inference")
def a_subclass_keeps_what_it_overrides(old, new):
    def use(file):
        class Plain(file.RMSNorm):
            def forward(self, x):
                return super().forward(x) + 1

        class Other(file.RMSNorm):
            def _normalised(self, x):
                return x.tanh()

        with torch.no_grad():
            assert bool(launches(lambda: Plain(8)(torch.ones(3, 8)))) == (file is new)
            values = Other(8)(torch.randn(3, 8))
        return values, trained(Plain(8)), trained(Other(8))

    alike(old, new, use)


@on("inference")
def unjudged_functions_and_methods_stay_as_they_were(old, new):
    def use(file):
        x, w, norm = leaf(3, 8), leaf(8), file.RMSNorm(8)
        nn.init.normal_(norm.weight)
        results = [call(x, w) for call in (file.times, file.unjudged, file.also_unjudged)]
        with torch.no_grad():
            values = norm.without_weight(x)
        return values, gradients([*results, norm.without_weight(x)], [x, w])

    alike(old, new, use)


@on("inference")
def a_keyword_alone_needs_a_gradient(old, new):
    alike(old, new, lambda f: gradients(f.parts(torch.randn(3, 8), gain=(w := leaf(8))), w))


@on("inference")
def a_global_and_a_closure_learn(old, new):
    x = torch.randn(3, 8)
    alike(
        old, new, lambda file: [gradients(f(x), file.GAIN) for f in (file.by_global, file.closure)]
    )


@on("inference")
def a_change_in_place_is_recorded(old, new):
    def use(file):
        x, w = torch.randn(3, 8), leaf(8)
        file.scale_(x, w)
        return gradients(x, w)

    alike(old, new, use)


@on("inference")
def dropout_stays_in_training_mode(old, new):
    with torch.no_grad():
        alike(old, new, lambda file: file.Head(8)(torch.randn(3, 8)))


@on("inference")
def second_derivatives_are_right(old, new):
    def use(file):
        norm, x = file.RMSNorm(8), leaf(3, 8)
        (first,) = torch.autograd.grad(norm(x).sum(), x, create_graph=True)
        return gradients(first, [x, norm.weight])

    alike(old, new, use)


@on("inference")
def other_ways_to_differentiate_work(old, new):
    def use(file):
        norm, x = file.RMSNorm(8).requires_grad_(False), torch.randn(3, 8)
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(norm(forward_ad.make_dual(x, x.cos()))).tangent
        by_row = torch.vmap(torch.func.grad(lambda row: norm(row).sin().sum()))(x)
        swapped = torch.func.functional_call(norm, {"weight": (w := leaf(8))}, x)
        checkpoint(norm, y := leaf(3, 8), use_reentrant=True).sin().sum().backward()
        return tangent, by_row, gradients(swapped, w), y.grad

    alike(old, new, use)


@on("inference")
def it_trains_as_one_compiled_graph(old, new):
    for name in ("RMSNorm", "Block"):
        alike(
            old, new, lambda f, name=name: trained(compiled(getattr(f, name)(8)), torch.randn(3, 8))
        )
    alike(
        old, new, lambda f: gradients(compiled(f.parts)(torch.randn(3, 8), gain=(w := leaf(8))), w)
    )


@on("inference")
def a_compiled_model_takes_turns_at_training_and_inference(old, new):
    # The compiler cannot follow a launch into the interpreter.
    stand_in = lambda x, w, eps, block: nn.functional.rms_norm(x, (8,), w, eps).detach()  # noqa: E731
    launch = new._launch if torch.empty(0).is_cuda else stand_in

    def use(file):
        norm, x = compiled(file.RMSNorm(8)), torch.randn(3, 8)
        with torch.no_grad():
            values = norm(x)
        learnt = trained(norm, x)
        return values, learnt, norm.requires_grad_(False)(x), trained(norm)

    with patch.object(new, "_launch", launch):
        alike(old, new, use)


@on("trained")
def the_winner_gives_the_gradients_that_were_judged(old, new):
    x, w, bias = leaf(5), leaf(5), torch.randn(5)
    assert len(launches(lambda: gradients(new.affine(x, w, bias), [x, w]))) == 3
    alike(old, new, lambda file: gradients(file.affine(x, w, bias), [x, w]))


@on("trained")
def the_original_gives_the_others(old, new):
    x, w, bias = leaf(5), leaf(5), leaf(5)
    alike(old, new, lambda file: gradients(file.affine(x, w, bias), [x, w, bias]))
    alike(old, new, lambda f: torch.func.grad(lambda x: f.affine(x, w, bias.detach()).sum())(x))


@on("trained")
def a_weight_that_was_frozen_in_the_example_learns_from_the_original(old, new):
    layer, x = new.Layer(), leaf(5)
    assert not launches(lambda: trained(layer, x))
    alike(old, new, lambda file: trained(compiled(file.Layer()), x))
    layer.bias.requires_grad_(False)
    assert launches(lambda: trained(layer, x))


@on("trained")
def the_winners_double_backward_raises(old, new):
    x = leaf(5)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(new.affine(x, leaf(5), torch.ones(5)).sum(), x, create_graph=True)


@on("trained")
def the_winners_backward_compiles(old, new):
    stand_in = lambda a, b, c, add=0, gain=1.0: a * b * c * gain + add  # noqa: E731
    x, w, bias = leaf(5), leaf(5), torch.randn(5)
    with patch.object(new, "_launch", new._launch if x.is_cuda else stand_in):
        alike(old, new, lambda file: gradients(compiled(file.affine)(x, w, bias), [x, w]))


@on("unjudged_backward")
def a_backward_that_never_ran_gets_its_own_forward(old, new):
    x = leaf(5)
    for call in (new.Square.apply, new.square, new.squared):
        assert_close(torch.autograd.grad(call(x).sum(), x)[0], 2 * x)
        with torch.no_grad():
            assert launches(lambda call=call: call(x)) == ["_square_fast"]
    if x.is_cuda:
        assert_close(torch.autograd.grad(compiled(new.squared)(x).sum(), x)[0], 2 * x)


def load(path):
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    sys.modules["flopsmith"] = None
    folders, outcomes = dict(argument.split("=", 1) for argument in sys.argv[2:]), {}
    if sys.argv[1] == "cuda":
        torch.set_default_device("cuda")
    for name, (case, scenario) in SCENARIOS.items():
        try:
            scenario(*(load(Path(folders[case], file)) for file in ("before.py", "original.py")))
            outcomes[name] = None
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
