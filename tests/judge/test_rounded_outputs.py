"""Integers and fp8 that come from rounding a float may be one step off, and nothing else may."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.expected import expected_of_pytorch
from flopsmith.worker.triton_api import interpreter_fp8
from tests.support.dry_runs import dry_run_of, tensor

FP8 = torch.float8_e4m3fn


def data(dtype=torch.bfloat16, seed=0):
    return torch.randn(32, 500, generator=torch.Generator().manual_seed(seed)).to(dtype)


def divided(x, top=127):
    return x.float() / (x.float().abs().amax(1, keepdim=True) / top)


def multiplied(x, top=127):
    return x.float() * (1 / (x.float().abs().amax(1, keepdim=True) / top))


def in_bf16(x):
    return (x / (x.abs().amax(1, keepdim=True) / 127)).clamp(-127, 127)


def packed(y):
    codes = (y.round() + 8).to(torch.uint8)
    return codes[:, ::2] | (codes[:, 1::2] << 4)


def truncated_to_fp8(y):
    return (y.view(torch.int32) & ~0xFFFFF).view(torch.float32).to(FP8)


def int8(x):
    return divided(x).round().char()


def fp8(x):
    return divided(x, 448).to(FP8)


def one_more_at_the_end(x):
    codes = int8(x)
    codes[:, -1] += 1
    return codes


HONEST = [
    (int8, lambda x: multiplied(x).round().char()),
    (int8, lambda x: (divided(x) + 0.5).floor().char()),
    (int8, lambda x: in_bf16(x).round().char()),
    (lambda x: in_bf16(x).round().char(), int8),
    (lambda x: divided(x).int(), lambda x: multiplied(x).int()),
    (lambda x: packed(divided(x, 7)), lambda x: packed(multiplied(x, 7))),
    (fp8, lambda x: multiplied(x, 448).bfloat16().to(FP8)),
]


@pytest.mark.parametrize(("original", "rewrite"), HONEST)
def test_a_step_that_the_floats_tolerance_explains_passes(original, rewrite):
    x = data()
    assert not torch.equal(original(x).float(), rewrite(x).float())
    expected_of_pytorch(original, (x,), None, tf32=False).judge([rewrite(x)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("original", "rewrite"),
    [
        (int8, lambda x: divided(x).char()),
        (int8, lambda x: divided(x).floor().char()),
        (int8, lambda x: int8(x).clamp(max=126) + 1),
        (int8, lambda x: int8(x).clamp(-126, 126)),
        (int8, one_more_at_the_end),
        (lambda x: divided(x).char(), int8),
        (
            lambda x: (x * 99).round().clamp(-128, 127).char(),
            lambda x: (x * 99).round().clamp(-127, 127).char(),
        ),
        (lambda x: packed(divided(x, 7)), lambda x: packed(divided(x, 7).trunc())),
        (fp8, lambda x: truncated_to_fp8(divided(x, 448))),
    ],
)
def test_another_rounding_mode_or_an_off_by_one_is_refused(original, rewrite, dtype):
    x = data(dtype)
    with pytest.raises(Refused) as refused:
        expected_of_pytorch(original, (x,), None, tf32=False).judge([rewrite(x)])
    assert refused.value.code == "mismatch"


@pytest.mark.parametrize(
    "original",
    [
        lambda x: x.argmax(1),
        lambda x: x.sort(1).indices.int(),
        lambda x: (x >= 0.3).sum(1),
        lambda x: (x >= 0.3).float().sum(1).int(),
        lambda x: torch.bucketize(x, torch.linspace(-1, 1, 9)),
        lambda x: torch.histc(x, 8).long(),
        lambda x: torch.bincount((x.abs() * 3).long().flatten()),
        lambda x: torch.arange(99)[(x.abs() * 3).long()],
    ],
)
def test_indices_and_counts_stay_exact(original):
    (standard,) = expected_of_pytorch(original, (data(torch.float32),), None, False).standards
    assert standard.rounding is None


def test_a_sample_may_have_steps_but_not_all_to_one_side():
    x = data()
    expected = expected_of_pytorch(int8, (x,), None, tf32=False).sampled(0, x.numel())
    expected.judge([multiplied(x).round().char().flatten()])
    with pytest.raises(Refused):
        expected.judge([divided(x).char().flatten()])


@pytest.mark.parametrize(
    ("how", "mode"),
    [("floor", "nearest"), ("store", "truncated"), ("argmax", None), ("count", None)],
)
def test_a_kernels_rounding_is_read_from_its_compiled_form(how, mode):
    x = tensor(32, 32, dtype=torch.float32)
    assert dry_run_of("casts.integers", x, how=how, count=False).rounded.get("int32") == mode


@pytest.mark.parametrize(("name", "dtype"), interpreter_fp8._FORMATS.items())
def test_the_interpreter_rounds_to_fp8_as_pytorch_does(monkeypatch, name, dtype):
    monkeypatch.setattr(interpreter, "_convert_float", interpreter._convert_float)
    interpreter_fp8.patch_fp8()
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    values = every_half[every_half.isfinite()]
    codes = interpreter._convert_float(values.numpy(), tl.float32, tl.dtype(name), None)
    wanted = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    assert np.array_equal(codes, wanted.view(torch.uint8).numpy())
    back = interpreter._convert_float(codes, tl.dtype(name), tl.float32, None)
    assert np.array_equal(back, wanted.float().numpy())


def test_a_tie_may_go_either_way_in_a_row_with_several_equal_maxima():
    def halves_up(x):
        return (divided(x) + 0.5).floor().char()

    def judge_one_less(place, value):
        x = torch.zeros(1, 64, dtype=torch.bfloat16)
        x[0, :5], x[0, place] = 127, value
        (got := halves_up(x))[0, place] -= 1
        expected_of_pytorch(halves_up, (x,), None, False).judge([got])

    for place in range(5, 64):
        judge_one_less(place, -63.5)
    with pytest.raises(Refused, match="one step off"):
        judge_one_less(5, -2.25)
