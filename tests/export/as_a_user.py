"""Calls the exported `axpy` and `library` modules as their user would, without flopsmith.

Run as `python as_a_user.py AXPY_MODULE LIBRARY_MODULE DEVICE`. A failed assertion ends it.
"""

import importlib
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

sys.modules["flopsmith"] = None
paths, device = [Path(path) for path in sys.argv[1:3]], sys.argv[3]
sys.path += [str(path.parent) for path in paths] + [str(paths[1].parent / "library_task/project")]
axpy, library = (importlib.import_module(path.stem) for path in paths)
torch.set_default_device(device)
ran = []
versions = axpy.FUNCTIONS["run"]
winner = versions.winner
versions.winner = lambda **arguments: (ran.append(1), winner(**arguments))[1]


def wins(y, x):
    ran.clear()
    want = y + 3 * x, x / 2
    got = axpy.run(y, x)
    assert got[0] is y
    assert_close(got, want)
    return bool(ran)


def only_verified_calls_get_the_winner():
    assert wins(torch.randn(300), torch.randn(300))
    assert not wins(torch.randn(301), torch.randn(301))
    assert not wins(torch.randn(300).double(), torch.randn(300).double())
    assert not wins(torch.randn(301)[1:], torch.randn(300))


def other_versions_get_the_original_and_one_warning():
    for machine in axpy.VERIFIED["machines"]:
        machine["triton"] = "0.1"
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert not any(wins(torch.randn(300), torch.randn(300)) for _ in range(2))
    assert sum("was not verified on" in str(warning.message) for warning in seen) == 1
    axpy.trust_this_machine(device)
    assert wins(torch.randn(300), torch.randn(300))


def one_graph_serves_verified_and_other_shapes():
    compiled = torch.compile(axpy.run, fullgraph=True, backend="aot_eager")
    for size in (300, 77, 78):
        y, x = torch.randn(2, size).unbind()
        y, want = y.clone(), (y + 3 * x, x / 2)
        assert_close(compiled(y, x.clone()), want)
        assert_close(y, want[0])


def an_op_in_place_has_the_gradients_of_the_reference():
    x = torch.randn(300, requires_grad=True)
    y, half = axpy.run(torch.zeros(300), x)
    (y + half).sum().backward()
    assert_close(x.grad, torch.full((300,), 3.5))


def a_layer_keeps_its_weights_and_its_backward():
    layer, x = library.Layer(20, 3.0).eval(), torch.randn(3, 20, requires_grad=True)
    assert list(layer.state_dict()) == ["weight"]
    if device == "cuda":
        torch.compile(layer, fullgraph=True)(x).sum().backward()
        assert_close(x.grad, torch.full((3, 20), 3.0))
        assert_close(layer.weight.grad, 3 * x.detach().sum(0))
        y = library.dispatch(x, layer.weight, both=True)["y"]
        with pytest.raises(RuntimeError, match="no gradient"):
            y.sum().backward()


def a_call_that_fits_no_op_needs_no_backward_to_go_forward():
    x, weight = torch.randn(3, 20), torch.nn.Parameter(torch.ones(20))
    with patch.object(library, "dispatch_original") as original:  # The real one needs a card.
        assert library.dispatch(x, weight, both=1) is original.return_value


def the_interpreter_says_why_a_call_is_not_one_graph():
    if device == "cpu":
        y = torch.randn(300)
        with pytest.raises(RuntimeError, match="No op stands for this call"):
            torch.compile(lambda y: axpy.run(y, y), fullgraph=True, backend="aot_eager")(y)
        want = 4 * y
        torch.compile(lambda y: axpy.run(y, y), backend="aot_eager")(y)
        assert_close(y, want)
        torch.compiler.reset()


only_verified_calls_get_the_winner()
the_interpreter_says_why_a_call_is_not_one_graph()
one_graph_serves_verified_and_other_shapes()
an_op_in_place_has_the_gradients_of_the_reference()
other_versions_get_the_original_and_one_warning()
a_layer_keeps_its_weights_and_its_backward()
a_call_that_fits_no_op_needs_no_backward_to_go_forward()
print("all as expected")
