"""What counts as close to the wide reference, with no sandbox."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.objective import step_speedup
from flopsmith.protocol.step import RunSteps
from flopsmith.worker.model.accuracy import References
from flopsmith.worker.model.app import App
from flopsmith.worker.model.sketches import sketch
from flopsmith.worker.model.trajectory import SketchedSteps
from flopsmith.worker.model.wide import NearTies, Widened, WidenedCalls
from flopsmith.worker.tensors import tensors_in


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.router = nn.Embedding(64, 32), nn.Linear(32, 8)
        self.experts = nn.Parameter(torch.randn(8, 32, 64) / 6)

    def forward(self, tokens):
        x = self.embedding(tokens)
        weights, chosen = self.router(x).topk(2)
        return torch.einsum("td,tkdv,tk->tv", x, self.experts[chosen], weights.softmax(-1))


def training(model, tokens, optimizer):
    loss = nn.functional.cross_entropy(model(tokens).float(), tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@torch.no_grad()
def generating(model, tokens, _):
    for _ in range(3):
        tokens = torch.multinomial(model(tokens).float().softmax(-1), 1)[:, 0]
    return tokens


def judged(step, dtype, seed, change):
    def sketched(plan, module=None):
        torch.manual_seed(0)
        model = Experts().to(dtype)
        built = model, torch.arange(12), torch.optim.SGD(model.parameters(), lr=0.01)
        return SketchedSteps(App(built, step), plan, module).make()

    original = sketched(plan := RunSteps("", seed, "original", 4, 4))
    plan = plan.following(original.trajectory)
    references = References(original, *(sketched(replace(plan, way=w)) for w in ("wide", "ties")))
    module = SimpleNamespace(__name__="", apply=change, call_counts=lambda reset=False: {})
    return references.judge(sketched(replace(plan, way="watched"), module))


def rounding_otherwise(model):
    weight, bias = model.router.weight, model.router.bias
    model.router.forward = lambda x: x[:, :8] @ weight[:, :8].T + bias + x[:, 8:] @ weight[:, 8:].T


@pytest.mark.parametrize("step", [training, generating])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_roundings_pass_though_routes_and_tokens_flip(step, dtype):
    found = [judged(step, dtype, seed, rounding_otherwise) for seed in range(2)]
    assert {one.reference for one in found} == {"float32" if dtype.itemsize == 2 else "float64"}


def in_half(model):
    model.router.register_forward_pre_hook(lambda _, args: args[0].half().float())


def frozen(model):
    model.router.bias.requires_grad_(False)


def doubling_a_gradient(model):
    model.experts.register_hook(lambda gradient: 2 * gradient)


def overflowing(model):
    model.experts.register_hook(lambda gradient: gradient.index_fill(2, torch.tensor(0), 1e30))


@pytest.mark.parametrize(
    ("dtype", "change", "words"),
    [
        (torch.float32, in_half, "times as far from the float64 reference"),
        (torch.bfloat16, frozen, "router.bias that the optimizer gets is missing"),
        (torch.bfloat16, doubling_a_gradient, "the gradient of experts that the optimizer gets"),
        (torch.bfloat16, overflowing, "NaN, infinite or huge"),
    ],
)
def test_lost_precision_and_wrong_gradients_fail(dtype, change, words):
    with pytest.raises(Refused, match=words):
        judged(training, dtype, 1, change)


def test_the_wide_reference_is_fp32_and_keeps_no_wide_weight():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(64, 300), nn.LayerNorm(300)).bfloat16()
    x, saved, widened = torch.randn(2, 4, 64).bfloat16(), [], Widened(torch.bfloat16)
    widened.widen_in_place([x])
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with WidenedCalls(widened), widened, hooks:
        (result := model(x)).pow(3).sum().backward()
    with torch.inference_mode(), WidenedCalls(widened), widened:
        inferred = model(x)
    assert {t.dtype for t in tensors_in(saved) if t.numel() == 64 * 300} == {torch.bfloat16}
    gradient = model[1].weight.grad
    model.zero_grad()
    (wanted := model.float()(x)).pow(3).sum().backward()
    torch.testing.assert_close((result, inferred), (wanted, wanted))
    torch.testing.assert_close(gradient, model[1].weight.grad.bfloat16())


def test_only_near_ties_are_flipped():
    scores = torch.tensor([[3.0, 2.0, 1.999, 0.0], [3.0, 2.0, 1.0, -torch.inf]])
    with NearTies(torch.bfloat16, flips=True, applies=lambda: True):
        assert scores.topk(2).indices.tolist() == [[0, 2], [0, 1]]
        assert scores[:, 1:].argmax(1).tolist() == [1, 0]


def test_a_sketch_keeps_distances_and_misses_no_element():
    torch.manual_seed(0)
    tensor, noise = torch.randn(2, 1000, 1004)
    numbers = sketch("", tensor, 5)[1]
    assert (sketch("", tensor + noise, 5)[1] - numbers).norm() == pytest.approx(1002, rel=0.15)
    tensor[731, 17] += 1
    assert (sketch("", tensor, 5)[1] - numbers).norm() == pytest.approx(1, rel=1e-4)


def test_a_step_that_the_host_paces_needs_a_larger_gain():
    mine, peer = [1000.0] * 10, [1040.0] * 10
    assert step_speedup(mine, peer, True).low < 1 < 1.02 < step_speedup(mine, peer, False).low
