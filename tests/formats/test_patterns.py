"""Triangular and symmetric inputs, which stay so however the judge alters them."""

import pytest
import torch

from flopsmith.protocol.errors import UsageError
from flopsmith.worker.referee.inputs import scalings, shuffle
from flopsmith.worker.task import Task
from flopsmith.worker.transforms import PATTERNS, pattern_of, transformed
from tests.formats.judges import judge_of_file
from tests.formats.samples import edited

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, upper, plain):
        return upper + plain


n = 64


def get_inputs():
    return [torch.rand(n, n).triu(), torch.rand(n, n)]


def get_init_inputs():
    return []
"""
ANSWER = """\
import torch
import triton
import triton.language as tl


@triton.jit
def add(upper_ptr, plain_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    upper = tl.load(upper_ptr + row * n + cols, (cols >= row) & (cols < n), 0.0)
    plain = tl.load(plain_ptr + row * n + cols, cols < n, 0.0)
    tl.store(out_ptr + row * n + cols, upper + plain, cols < n)


class ModelNew(torch.nn.Module):
    def forward(self, upper, plain):
        out, n = torch.empty_like(upper), len(upper)
        add[(n,)](upper, plain, out, n, BLOCK=triton.next_power_of_2(n))
        return out
"""


def task_with(domain):
    return Task(None, tuple, [], [], ["x"], domains={"x": domain})


@pytest.mark.parametrize("pattern", PATTERNS)
def test_an_altered_matrix_has_new_values_and_its_old_pattern(pattern):
    task, x = task_with(pattern), PATTERNS[pattern](torch.rand(2, 9, 9))
    for transform in [shuffle(task, (x,)), *(transform for _, transform in scalings(task, (x,)))]:
        (altered,) = transformed((x,), transform)
        assert pattern_of(altered) == pattern
        assert not torch.equal(altered, x)
        assert altered.count_nonzero() == x.count_nonzero()


@pytest.mark.parametrize("shape", [(9, 9), (9, 5), (9, 1), (1, 1), (9,), ()])
def test_random_values_have_no_pattern(shape):
    assert pattern_of(torch.rand(shape)) is None


def test_a_pattern_that_the_shape_rules_out_is_the_tasks_fault():
    with pytest.raises(UsageError, match=r'`x` "symmetric", but its shape is \[3, 5\]'):
        shuffle(task_with("symmetric"), (torch.rand(3, 5),))


@pytest.mark.slow
def test_ones_that_are_square_by_chance_have_no_pattern(tmp_path):
    problem = edited(PROBLEM, "torch.rand(n, n).triu(), torch.rand(n, n)", "x.new_ones(m, n), x")
    problem = edited(problem, "    return [x.", "    x = torch.rand(m, n)\n    return [x.")
    with judge_of_file(tmp_path, edited(problem, "n = 64", "m = 64\nn = 64")) as judge:
        assert "DOMAIN" not in judge.setup.task_source


@pytest.mark.slow
def test_an_answer_may_skip_the_zeros_of_a_triangular_input_and_nothing_else(tmp_path):
    with judge_of_file(tmp_path, PROBLEM) as judge:
        assert judge.check(ANSWER).correct
        assert judge.setup.work.redundant_bytes == 64 * 64 * 4 // 2
        for wrong in (
            edited(ANSWER, "cols, cols < n, 0.0", "cols, (cols >= row) & (cols < n), 0.0"),
            edited(ANSWER, "upper + plain", "tl.abs(upper) + plain"),
        ):
            assert judge.check(wrong).failure.kind == "mismatch"
