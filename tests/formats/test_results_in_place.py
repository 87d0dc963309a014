"""Functions that write into an argument and return it."""

import pytest

from tests.formats.samples import edited, write
from tests.formats.subject import Subject
from tests.support.machine import sandbox_kind

_TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def _scale(x_ptr, y_ptr, n, factor):
    offs = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y_ptr + offs, factor * tl.load(x_ptr + offs, offs < n), offs < n)


def scaled(x, out, factor):
    _scale[(triton.cdiv(len(x), 256),)](x, out, len(x), factor)
    return out


def twice(x, out):
    return scaled(x, out, 2.0), x


if __name__ == "__main__":
    twice(torch.randn(1000, device="cuda"), torch.randn(1000, device="cuda"))
"""
_PYTORCH = edited(_TRITON, "scaled(x, out, 2.0)", "torch.mul(x, 2, out=out)")


@pytest.mark.parametrize("original", [_TRITON, _PYTORCH], ids=["triton", "pytorch"])
def test_a_changed_argument_is_returned_itself_and_another_may_be_copied(tmp_path, original):
    path = write(tmp_path, {"ops.py": original}) / "ops.py"
    with Subject(f"{path}:twice", None, {"sandbox": sandbox_kind(), "example": path}) as subject:
        copied = subject.judge.check(edited(_TRITON, "2.0), x", "2.0).clone(), x"))
        assert "not a copy" in copied.failure.message
        copy_of_x = "2.0), scaled(x, torch.empty_like(x), 1.0)"
        harmless = subject.judge.check(edited(_TRITON, "2.0), x", copy_of_x))
        assert harmless.correct, harmless.failure
