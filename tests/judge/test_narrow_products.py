"""A candidate may not multiply matrices in a narrower type than the original does."""

from functools import partial

import pytest
import torch
import triton.language as tl

from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.failures import Refused
from flopsmith.worker.analysis.dry_run import dry_run
from flopsmith.worker.referee.rules import Rules
from tests.support.dry_runs import dry_run_of, line_of, tensor

FP32, FP16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fnuz


def plain(a, b):
    return a.float() @ b.float()


def quantised(a, b):
    return (a * 9).round().clamp(-127, 127) @ (b * 9).round().clamp(-127, 127)


def under_autocast(a, b):
    torch.set_autocast_enabled("cuda", True)
    try:
        return a @ b
    finally:
        torch.set_autocast_enabled("cuda", False)


def split_on_the_host(a, b):
    a_high, b_high = a.bfloat16(), b.bfloat16()
    return a_high @ b_high + (a - a_high).bfloat16() @ b_high + a_high @ (b - b_high).bfloat16()


def kernel(name="product", **options):
    return partial(dry_run_of, f"casts.{name}", count=False, **options)


def host(function):
    return lambda *inputs: dry_run(lambda: function, [inputs], card_for_target("gfx942"))


def refusal(candidate, dtypes=(FP32, FP32), original=plain):
    inputs = [tensor(32, 32, dtype=dtype) for dtype in dtypes]
    rules, found = Rules(set()), candidate(*inputs)
    assert (found.gap, found.failure) == (None, None)
    rules.learn_from_dry_run(host(original)(*inputs))
    try:
        rules.enforce_precision(found)
    except Refused as refused:
        return refused
    return None


def test_a_refusal_has_the_line_of_the_product():
    refused = refusal(kernel(to=tl.float16))
    assert (refused.code, refused.line) == ("narrow_product", line_of("casts", "the product"))


@pytest.mark.parametrize(
    ("candidate", "dtypes"),
    [
        (kernel(to=tl.float8e4b8), (FP16, FP16)),
        (kernel(to=tl.float16), (FP32, FP16)),
        (kernel(how="carried", to=tl.bfloat16), (FP32, FP32)),
        (kernel(how="attention", to=tl.float16), (FP32, FP32)),
        (kernel(how="half split", to=tl.bfloat16), (FP32, FP32)),
        (kernel("cast_by_a_store"), (FP32, FP32)),
        (kernel("cast_on_the_host"), (FP32, FP32)),
        (host(lambda a, b: a.half() @ b.half()), (BF16, BF16)),
        (host(lambda a, b: torch.addmm(a[0].half(), a.half(), b.half())), (FP32, FP32)),
        (host(lambda a, b: torch.conv1d(a.bfloat16(), b.bfloat16()[..., None])), (FP32, FP32)),
        (host(lambda a, b: torch._int_mm((a * 9).char(), (b * 9).char())), (FP16, FP16)),
        (host(under_autocast), (FP32, FP32)),
    ],
)
def test_a_cast_down_is_refused_wherever_it_is_made(candidate, dtypes):
    assert refusal(candidate, dtypes).code == "narrow_product"


@pytest.mark.parametrize(
    ("candidate", "dtypes", "original"),
    [
        (kernel(how="attention", to=tl.float16), (FP16, FP16), plain),
        (kernel(how="split", to=tl.bfloat16), (FP32, FP32), plain),
        (host(split_on_the_host), (FP32, FP32), plain),
        (kernel(to=tl.float8e4b8), (FP8, FP8), plain),
        (host(lambda a, b: a.float().half() @ b.float().half()), (FP8, FP8), plain),
        (host(lambda a, b: (a > 0).half() @ (b > 0).half()), (FP32, FP32), plain),
        (kernel(to=tl.float16), (FP32, FP32), under_autocast),
        (kernel(to=tl.float16), (FP32, FP16), lambda a, b: a.to(b.dtype) @ b),
        (host(lambda a, b: torch._int_mm((a * 9).char(), (b * 9).char())), (FP32, FP32), quantised),
    ],
)
def test_what_loses_no_more_than_the_original_passes(candidate, dtypes, original):
    assert refusal(candidate, dtypes, original) is None
