"""Originals that have no one answer at some shapes, with the real judge."""

from types import SimpleNamespace

import pytest
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from flopsmith.judge.client import WrongStart
from flopsmith.protocol.errors import UsageError
from flopsmith.worker.capture.codegen import HELPERS
from flopsmith.worker.triton_api.hooks import taking_config
from tests.formats.judges import judge_of_module, note, own_verdict
from tests.formats.samples import edited

_SUMS = """\
import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": size}) for size in (1, 2, 4, 8)], key=["cols"])
@triton.jit
def _sums(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    total = 0.0
    for first in range(0, cols, BLOCK):
        offs = first + tl.arange(0, BLOCK)
        total += tl.sum(tl.load(x_ptr + tl.program_id(0) * cols + offs, offs < cols, 0.0) + 1)
    tl.store(y_ptr + tl.program_id(0), total)


def sums(x):
    y = x.new_empty(len(x))
    _sums[(len(x),)](x, y, x.shape[1])
    return y


@triton.jit
def _next(x_ptr, y_ptr, STEP: tl.constexpr):
    tl.store(y_ptr + tl.program_id(0), 2 * tl.load(x_ptr + tl.program_id(0) + STEP))


def shifted(x, step):
    y = torch.empty_like(x)
    _next[(len(x),)](x, y, step)
    return y


@triton.jit
def _block_sums(x_ptr, y_ptr):
    offs = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(y_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + offs)))


def block_sums(x):
    y = x.new_empty(triton.cdiv(len(x), 4096))
    _block_sums[(len(y),)](x, y)
    return y


def half_written(x):
    y = torch.empty_like(x)
    _next[(len(x) // 2,)](x, y, 0)
    return y
"""


def judge_of_calls(folder, *calls, source=_SUMS):
    randn = 'def randn(*sizes): return torch.randn(sizes, device="cuda")'
    main = "".join(f"    {line}\n" for line in (randn, *calls))
    return judge_of_module(folder, f'{source}\n\nif __name__ == "__main__":\n{main}')


@pytest.mark.slow
def test_a_tile_that_suits_the_example_alone_keeps_other_widths_out_of_the_checks(tmp_path):
    with judge_of_calls(tmp_path, "sums(randn(6, 16))") as judge:
        assert own_verdict(judge).correct
        checks = judge.setup.task_source.partition("CHECK")[2].split("]")[0]
    assert '"x_0": 5, "x_1": 16' in checks


@pytest.mark.slow
def test_configs_that_disagree_on_the_example_itself_are_named(tmp_path):
    with pytest.raises(UsageError, match="depends on which autotune config"):
        judge_of_calls(tmp_path, "sums(randn(6, 12))")


@pytest.mark.slow
def test_a_call_that_reads_out_of_bounds_is_left_out_beside_sound_ones(tmp_path):
    calls = ["shifted(randn(6), 0)", "shifted(randn(6), 1)"]
    with judge_of_calls(tmp_path, *calls, "half_written(randn(6))") as judge:
        assert [found.text for found in judge.task.notes if found.code != "larger_bench"] == [
            "Checked 2 of the 3 calls in ops.py. Not checked: call 2 (line 54), `shifted(x: "
            "float32[6], step: 1)`, because the original reads out of bounds at the example's "
            "shape."
        ]
        assert sorted(judge.setup.functions) == ["half_written", "shifted"]
        assert '"step": 1' not in judge.setup.task_source


@pytest.mark.slow
def test_a_read_out_of_bounds_in_the_only_call_is_pointed_out(tmp_path):
    with judge_of_calls(tmp_path, "shifted(randn(6), 1)") as judge:
        assert note(judge, "original_reads_out_of_bounds")


@pytest.mark.slow
def test_a_read_out_of_bounds_at_the_timed_shape_alone_is_pointed_out(tmp_path):
    with judge_of_calls(tmp_path, "block_sums(randn(2**16 - 1))") as judge:
        assert note(judge, "original_reads_out_of_bounds")


@pytest.mark.slow
def test_an_original_whose_floats_change_from_call_to_call_is_no_standard(tmp_path):
    noisy = edited(_SUMS, "(x, y, step)\n", "(x * next(FACTORS), y, step)\n")
    noisy += "FACTORS = __import__('itertools').cycle([1, 2, 3])\n"
    with pytest.raises(UsageError, match="different results for the same inputs"):
        judge_of_calls(tmp_path, "shifted(randn(6), 0)", source=noisy)


@pytest.mark.slow
def test_an_original_that_differs_from_itself_is_told_so(tmp_path):
    unsteady = edited(_SUMS, "(x, y, step)\n", "(x, y, step)\n    y.mul_(SCALE)\n")
    unsteady += "SCALE = 1 + __import__('secrets').randbits(20)  # Another in each process.\n"
    judge = judge_of_calls(tmp_path, "shifted(randn(6), 0)", source=unsteady)
    with judge, pytest.raises(WrongStart, match="two calls with the same inputs disagree"):
        own_verdict(judge)


@pytest.mark.slow
def test_a_call_whose_grid_is_empty_is_not_timed(tmp_path):
    calls = ["shifted(randn(6), 0)", "half_written(randn(1))"]
    with judge_of_calls(tmp_path, *calls) as judge:
        assert judge.setup.bench == [{"call": "shifted_1", "x_0": size} for size in (6, 2**23)]


@pytest.mark.slow
def test_probing_keeps_the_runner_after_an_error_and_replaces_it_after_a_crash(tmp_path):
    fussy = """
RAISED = []

def fussy(x):
    if len(x) % 2:
        RAISED.append(len(x))
        raise ValueError("odd")
    if x.shape[1] % 2:
        assert RAISED, "it was restarted"
    return shifted(x.flatten(), 0)

def fragile(x):
    if len(x) % 2:
        __import__("os").abort()
    return shifted(x.flatten(), 0)
"""
    calls = ["fussy(randn(6, 8))", "fragile(randn(6, 8))"]
    with judge_of_calls(tmp_path, *calls, source=_SUMS + fussy) as judge:
        checks = judge.task.files["task.py"]
    assert '"fussy_1", "x_0": 6, "x_1": 7' in checks
    assert '"fragile_1", "x_0": 6, "x_1": 7' in checks


def test_configs_are_taken_unlike_ones_first_and_those_that_do_not_fit_are_passed_over():
    def function():
        """Stands for a kernel's code."""

    def launch(BLOCK, **_):
        if BLOCK == 256:
            raise OutOfResources(2, 1, "shared memory")
        return BLOCK

    configs = [triton.Config({"BLOCK": size}) for size in (32, 64, 256, 8)]
    tuner = Autotuner(SimpleNamespace(fn=function, run=launch), [], configs, [], None, None)
    taken = []
    for number in range(4):
        with taking_config(number) as counts:
            taken.append(tuner.run())
    assert (taken, counts, tuner.configs) == ([32, 8, 8, 64], [4], configs)


def test_more_distinct_indices_than_the_example_had_are_the_same_in_every_draw(tmp_path):
    """A shape is tried with one draw, and other indices might go out of bounds."""
    (tmp_path / "values.json").write_text('{"starts": [0, 8], "ends": [8, 9]}')
    helpers = {"__file__": tmp_path / "task.py"}
    exec(f"import json, math, torch\nfrom pathlib import Path\n{HELPERS['recorded']}", helpers)
    first, second = (helpers["recorded"]("starts", (20,), 100).tolist() for _ in range(2))
    assert first == second != sorted(first)
    assert len(set(first)) == 20
    assert helpers["recorded"]("ends", (20,), 100).tolist() != first
