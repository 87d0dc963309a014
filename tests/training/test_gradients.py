"""From plain PyTorch, a kernel's own backward pass is held to float64 autograd."""

import pytest

from flopsmith.agents.feedback.root_cause import root_cause
from flopsmith.profiler.wording import profile_text
from tests.formats.samples import write
from tests.training.samples import GATED, TWO_PASSES, edited, judge_of, write_task

pytestmark = pytest.mark.slow

SAVE, SAVED = "ctx.save_for_backward(h, gain)", "h, gain = ctx.saved_tensors"
ALLOCATE, DENSE = "dx, parts = torch.empty_like(h), h", "dy, dh = dy.contiguous(), dh.contiguous()"
RETURN = "return dx, dx, parts.sum(0)"
WRONG = {
    "weight_gradient": (["tl.sum(h * h * dy, 0)", "tl.sum(h * dy, 0)"], "the gradient of `gain`"),
    "dropped_upstream": ([" + tl.load(dh_ptr + at, mask=mask)", ""], "the gradient of `x`"),
    "missing_gradient": ([RETURN, "return dx, None, parts.sum(0)"], "None"),
    "clamped_upstream": (
        ["[None, :] * dy +", "[None, :] * tl.minimum(dy, 20.0) +"],
        "`upstream gradient` scaled by 50",
    ),
    "no_backward": (
        ["Gated.apply(x,", "Gated.forward(torch.autograd.function.FunctionCtx(), x,"],
        "has no gradient",
    ),
    "global_state": (
        [SAVE, "STATE['saved'] = h.detach(), gain", SAVED, "h, gain = STATE['saved']"],
        "further forward passes",
    ),
    "overwrites_what_it_saved": (
        [SAVE, "ctx.save_for_backward(h.clone(), gain)", ALLOCATE, "dx, parts = h, h"],
        "retained graph",
    ),
    "overwrites_upstream": ([ALLOCATE, "dx, parts = dy, h"], "changed its upstream gradient"),
    "assumes_dense_upstream": (
        [DENSE, "dy, dh = (t if 0 in t.stride() else t.contiguous() for t in (dy, dh))"],
        "broadcast upstream",
    ),
    "one_flag_for_two_inputs": (
        [RETURN, "return dx, dx * ctx.needs_input_grad[0], parts.sum(0)"],
        "needs",
    ),
    "unused_output": (
        [SAVE, f"{SAVE}; ctx.set_materialize_grads(False)"],
        "the loss uses output",
    ),
}
ADVICE = {
    "weight_gradient": "Derive that gradient again",
    "no_backward": "`torch.autograd.Function`",
    "global_state": "in `ctx`",
    "overwrites_what_it_saved": "to new tensors",
    "assumes_dense_upstream": "`.contiguous()`",
    "one_flag_for_two_inputs": "needs_input_grad",
    "unused_output": "`None` for zeros",
}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with judge_of(write_task(tmp_path_factory.mktemp("task"))) as judge:
        yield judge


def test_a_right_kernel_wins_and_has_both_passes_in_its_profile(judge):
    verdict = judge.check(GATED)
    assert (verdict.failure, verdict.beats_start) == (None, True)
    assert not {"no_float64", "dropped_shape", "start_fails_too"} & set(verdict.codes)
    profile = judge.profile(GATED)
    passes = {kernel.name: kernel.in_backward for kernel in profile.kernels}
    assert passes == {"forward_kernel": False, "backward_kernel": True}
    assert "Passes: Forward" in profile_text(profile)
    # x, skip, y, h, two upstream gradients, h again, and one gradient for both x and skip.
    assert profile.bytes_needed == pytest.approx(8 * 4 * 8192 * 2048, rel=0.001)
    assert not any("forward_kernel, backward_kernel" in one.evidence for one in profile.findings)


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_backward_pass_is_refused(judge, fault):
    changes, words = WRONG[fault]
    verdict = judge.check(source := edited(GATED, *changes))
    assert verdict.correct is False
    assert words in verdict.failure.message
    assert ADVICE.get(fault, "") in root_cause(verdict.failure, source, GATED).fix


HEEDLESS = """
import torch
import triton
import triton.language as tl

@triton.jit
def times(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y_ptr + at, 3 * tl.load(x_ptr + at, mask=at < n), mask=at < n)

def tripled(x):
    y = x.new_empty(x.shape)
    times[(triton.cdiv(x.numel(), 256),)](x, y, x.numel())
    return y

class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return tripled(x.contiguous())

    @staticmethod
    def backward(ctx, dy):
        return tripled(dy)

def triple(x):
    return Triple.apply(x)
"""


def test_a_kernel_is_not_held_to_an_originals_fault_with_upstream_layouts(tmp_path):
    example = "from ops import *\nx = torch.randn(6, 40, requires_grad=True)\ntriple(x).backward(x)"
    (tmp_path / "ops.py").write_text(HEEDLESS)
    (tmp_path / "try_it.py").write_text(example)
    with judge_of(f"{tmp_path}/ops.py:triple", tmp_path / "try_it.py") as judge:
        mended = judge.check(edited(HEEDLESS, "tripled(dy)", "tripled(dy.contiguous())"))
        as_it_was = judge.check(edited(HEEDLESS, "3 * tl", "3.0 * tl"))
    assert (mended.failure, "start_fails_too" in mended.codes) == (None, False)
    assert (as_it_was.failure, "start_fails_too" in as_it_was.codes) == (None, True)


def test_a_fast_path_for_round_sizes_gets_the_same_calls(judge):
    stash = f"{SAVE}; STATE['h'] = h.detach()"
    fast = f"{SAVED}; h = h if h.shape[1] % 64 else STATE['h']"
    verdict = judge.check(edited(GATED, SAVE, stash, SAVED, fast))
    assert "round sizes, with further forward passes" in verdict.failure.message


def test_one_pass_may_stay_in_pytorch_but_not_both(judge):
    backward = "d = 2 * h * gain * dy + dh\n        return d, d, (h * h * dy).sum(0)"
    assert judge.check(edited(GATED, DENSE, backward)).correct
    forward = f"h = x + skip\n        y = h * h * gain\n        {SAVE}"
    verdict = judge.check(edited(GATED, DENSE, backward, SAVE, forward))
    assert verdict.failure.code == "pytorch_result"


def hoarding(source):
    return edited(source, SAVE, f"{SAVE}; ctx.hoard = h.new_empty(5, *h.shape)")


def test_a_winner_may_need_a_tenth_more_memory_unless_the_user_allows_more(judge, tmp_path):
    verdict = judge.check(hoarding(GATED))
    (at,) = verdict.speed.workloads
    assert (verdict.correct, verdict.speed.standing, verdict.beats_start) == (True, "faster", False)
    assert at.step.saved_bytes == 5 * 4 * 8192 * 2048
    assert 1.1 < at.step.peak_bytes / at.start_step.peak_bytes < 1.5
    assert "--max-memory" in verdict.warnings[0]
    assert "peak memory" in judge.time_quickly([hoarding(GATED)])[0].dropped
    with judge_of(write_task(tmp_path), max_memory=1.5) as generous:
        assert generous.check(hoarding(GATED)).beats_start


def test_the_profile_finds_intermediates_that_could_be_computed_again(judge):
    copies = "ctx.save_for_backward(h * 2, h * 3, h * 4, gain)"
    source = edited(
        GATED, SAVE, copies, SAVED, "a, b, c, gain = ctx.saved_tensors; h = c - b + a * 0"
    )
    assert "saved_tensors" in [finding.bottleneck for finding in judge.profile(source).findings]
    assert "saved_tensors" not in [finding.bottleneck for finding in judge.profile(GATED).findings]


def test_an_original_that_keeps_state_and_overwrites_is_no_standard_for_that(tmp_path):
    right = (TWO_PASSES / "faster_backward.py").read_text()
    sloppy = edited(
        right,
        *("ctx.save_for_backward(x)", "Cube.last = x"),
        *("(x,) = ctx.saved_tensors", "x = Cube.last"),
        *("dy, dx = dy.contiguous(), torch.empty_like(x)", "dy = dx = dy.contiguous()"),
    )
    write(tmp_path, {"ops.py": sloppy, "use.py": (TWO_PASSES / "try_it.py").read_text()})
    with judge_of(f"{tmp_path / 'ops.py'}:Cube", tmp_path / "use.py") as judge:
        assert judge.check(right).failure is None
        like_it = judge.check(sloppy + "\n")
    assert (like_it.correct, "start_fails_too" in like_it.codes) == (True, True)
