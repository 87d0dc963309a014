"""Regions' tasks before the judge, and the choices of a router."""

import pytest
import torch

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.profiler.techniques import Platform
from flopsmith.prompts.render import render
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import region_in
from flopsmith.worker.referee.choices import expected_with_choices
from flopsmith.worker.runtime.compare import Standard
from flopsmith.worker.runtime.expected import expected_of_pytorch
from flopsmith.worker.runtime.float64 import in_float64
from tests.support.simulated import WORKERS, SimulatedGpu


def routed(x, router, gains, chosen=None, dtype=torch.bfloat16):
    scores = (x.to(dtype) @ router.to(dtype).T).float().softmax(-1)
    chosen = scores.topk(4).indices if chosen is None else chosen(scores)
    return (scores.gather(-1, chosen)[..., None] * gains[chosen]).sum(-2).to(x.dtype), chosen


def reference(x, router, gains):
    shares, chosen = (x @ router.T).float().softmax(-1).topk(4)
    return (shares[..., None] * gains[chosen]).sum(-2).to(x.dtype), chosen


def fifth_where_close(scores):
    best, chosen = scores.topk(5)
    is_close = best[:, 3] - best[:, 4] < best[:, 0] / 64
    return torch.cat([chosen[:, :3], torch.where(is_close, chosen[:, 4], chosen[:, 3])[:, None]], 1)


def test_near_ties_excuse_an_honest_choice_and_no_error():
    torch.manual_seed(0)
    shapes = {(4096, 64): 1, (128, 64): 1 / 8, (128, 32): 1}
    inputs = tuple((torch.randn(shape) * scale).bfloat16() for shape, scale in shapes.items())

    def expect(function):
        return expected_of_pytorch(function, inputs, None, False)

    expected = expected_with_choices(reference, inputs, expect)
    out, chosen = routed(*inputs, dtype=torch.float32)
    assert (chosen != reference(*inputs)[1]).any(-1).sum() > 50
    for right in ([out, chosen], list(reference(*inputs))):
        expected.judge(right)
    # Without them, the reference's own flips would be its error, and would excuse this.
    slightly_wrong = (out * 1.04).bfloat16()
    expect(lambda *given: reference(*given)[0]).judge([slightly_wrong])
    wrong = {
        "differs from the reference": [slightly_wrong, chosen],
        "output 0 differs": [reference(*inputs)[0], chosen],
        "best scores": routed(*inputs, lambda scores: scores.topk(5).indices[:, [0, 1, 2, 4]]),
        "rounding explains": routed(*inputs, fifth_where_close, torch.float32),
        "different indices": [out, chosen[:, [0, 0, 1, 2]]],
        "below 128": [out, chosen + 1000],
    }
    for message, results in wrong.items():
        with pytest.raises(Refused, match=message):
            expected.judge(list(results))


def test_a_choice_as_accurate_as_the_references_passes_in_rows_where_that_is_lucky():
    def choose(level, slopes, offsets):
        return slopes * 2, ((level.float() - 100) * slopes / 4 + offsets).topk(4).indices

    def rounding_once(x, gain, slopes, offsets):
        return choose(x * gain, slopes, offsets)

    def expect(function):
        return expected_of_pytorch(function, inputs, None, False)

    torch.manual_seed(0)
    x, gain = (10 + torch.randn(2, 4096, 1) / 10).bfloat16()
    rest = torch.randn(2, 4096, 64).bfloat16()
    inputs, level = (x, gain, *rest), x.double() * gain
    expected = expected_with_choices(rounding_once, inputs, expect)
    expected.judge(list(choose((level * 0.9).bfloat16().double() / 0.9, *rest)))
    with pytest.raises(Refused, match="best scores"):
        expected.judge(list(choose(level + 1, *rest)))


def test_grouped_products_and_their_gradients_run_in_float64():
    def step(rows, experts):
        leaves = [one.detach().requires_grad_() for one in (rows, experts)]
        out = torch._grouped_mm(*leaves, offs=torch.tensor([8, 8, 24], dtype=torch.int32))
        return out, *torch.autograd.grad(out, leaves, out.detach())

    inputs = torch.randn(24, 16), torch.randn(3, 16, 8)
    for wide, plain in zip(in_float64(step, inputs, False)[0], step(*inputs), strict=True):
        assert wide.dtype == torch.float64
        torch.testing.assert_close(wide.float(), plain, atol=1e-3, rtol=1e-3)


KERNEL = """
import torch
import triton
import triton.language as tl

@triton.jit
def times(a_ptr, b_ptr, out_ptr, n):
    tl.extra.cuda.gdc_wait()
    at = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    a, b = tl.load(a_ptr + at, at < n), tl.load(b_ptr + at, at < n)
    tl.store(out_ptr + at, a * b.to(tl.float32), at < n)

def run(x, router, gains):
    shares, chosen = (x.float() @ router.float().T).softmax(-1).topk(2)
    mixed, out = (shares[..., None] * gains[chosen]).sum(-2), torch.empty_like(x)
    times[(triton.cdiv(x.numel(), 8192),)](mixed, x, out, x.numel(), launch_pdl=True)
    return out, chosen
"""


@pytest.mark.slow
def test_a_router_is_judged_and_timed_on_a_gpu(zoo, region_of, tmp_path_factory, monkeypatch):
    region = region_of((zoo.Experts().bfloat16(), (torch.randn(400, 16).bfloat16(),), {}))
    monkeypatch.setenv("PYTHONPATH", str(WORKERS))
    for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(folder := tmp_path_factory.mktemp("gpu")))
    with (
        Pool(SimulatedGpu(folder)) as pool,
        SandboxedJudge.of(read_task(region.folder), pool) as judge,
    ):
        verdict = judge.check(KERNEL)
        assert verdict.correct, verdict.failure
        assert verdict.speed.speedup > 0
        assert "timed_values" not in verdict.codes
        assert judge.check(KERNEL.replace("(shares[", "(1.1 * shares[")).failure.code == "mismatch"
        borrowing = judge.check(f"from region_original import original\n{KERNEL}")
        assert "`region_original`" in borrowing.failure.message
        setup, mark = judge.setup, region_in(judge.setup.task_source)
    values = {"native": False, "tool_calls": 0, "most_proposed": 4, "region": mark}
    prompt = render("optimizer", setup=setup, platform=Platform.of(setup), **values)
    assert "self.gains[chosen]" in prompt
    assert "Return the indices that `topk` chooses" in prompt


def test_a_lucky_reference_is_run_again_nearby():
    exact = torch.linspace(1, 2, 100, dtype=torch.float64)

    def standard(error):
        return Standard((exact + error).float(), exact, None, False)

    lucky, unlucky = standard(1e-5), standard(1e-4)
    with pytest.raises(Refused):
        lucky.judge(standard(2e-4).reference, "it")
    known = lucky.knowing(unlucky).knowing(lucky)
    assert known.judge(standard(2e-4).reference, "it").max_units == pytest.approx(2, rel=0.01)
    with pytest.raises(Refused):
        known.judge(standard(4e-4).reference, "it")
