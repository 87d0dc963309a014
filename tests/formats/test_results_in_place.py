"""Functions that write into an argument and return it."""

import pytest

from tests.formats.judges import judge_of_module
from tests.formats.samples import edited

_TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def _scale(x_ptr, y_ptr, n, factor, x_step, y_step):
    offs = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y_ptr + offs * y_step, factor * tl.load(x_ptr + offs * x_step, offs < n), offs < n)


def scaled(x, out, factor):
    _scale[(triton.cdiv(len(x), 256),)](x, out, len(x), factor, x.stride(0), out.stride(0))
    return out


def twice(x, out):
    return scaled(x, out, 2.0), x


if __name__ == "__main__":
    twice(torch.randn(1000, device="cuda"), torch.randn(1000, device="cuda"))
"""
_PYTORCH = edited(_TRITON, "scaled(x, out, 2.0)", "torch.mul(x, 2, out=out)")


@pytest.mark.parametrize("original", [_TRITON, _PYTORCH], ids=["triton", "pytorch"])
@pytest.mark.slow
def test_a_changed_argument_is_returned_itself_and_another_may_be_copied(tmp_path, original):
    with judge_of_module(tmp_path, original, "twice") as judge:
        copied = judge.check(edited(_TRITON, "2.0), x", "2.0).clone(), x"))
        assert copied.failure.code == "not_in_place"
        copy_of_x = "2.0), scaled(x, torch.empty_like(x), 1.0)"
        harmless = judge.check(edited(_TRITON, "2.0), x", copy_of_x))
        assert harmless.correct, harmless.failure
