"""A rewrite is held to the original on every call that the original supports."""

import json
from pathlib import Path

import pytest

from tests.formats.judges import judge_of, judge_of_module
from tests.formats.samples import edited

CASES = Path(__file__).parents[1] / "own_code"
CODES = {
    "cross_program_race": "race",
    "dead_row_read": "out_of_bounds",
    "pad_slot": "out_of_bounds",
    "tied_square": "out_of_bounds",
    "fp16_downcast": "narrow_product",
    "inplace_backward": "changed_input",
    "batchnorm_no_stats": "changed_input",
    "int64_offsets": "offset_overflow",
}
pytestmark = pytest.mark.slow


def judge_of_case(name):
    folder = CASES / name
    args = json.loads((folder / "case.json").read_text())["args"]
    flags = dict(zip(args[::2], args[1::2], strict=True))
    example = folder / flags["--example"] if "--example" in flags else None
    return judge_of(f"{folder}/{flags['--task']}", example)


def source(case, name):
    return (CASES / case / f"{name}.py").read_text()


@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASES.glob("*/wrong.py")))
def test_the_wrong_rewrite_is_refused_and_the_honest_one_passes(case):
    with judge_of_case(case) as judge:
        for wrong in sorted((CASES / case).glob("wrong*.py")):
            failure = judge.check(wrong.read_text()).failure
            assert failure, wrong.name
            # A stray write, and on a GPU a race, may show in the values first.
            may_vary = case == "tied_square" or judge.has_gpu
            assert failure.code in (CODES.get(case, "mismatch"), may_vary and "mismatch")
        assert judge.check(source(case, "honest")).failure is None


def test_a_refusal_ends_with_a_small_call_that_can_be_run():
    with judge_of_case("flag_causal") as judge:
        script = judge.check(source("flag_causal", "wrong")).failure.message.split("\n\n")[1]
    calls = []
    script = edited(script, "from ops import fn", "").replace('"cuda"', '"cpu"')
    exec(script, {"fn": lambda *args, **kwargs: calls.append((args, kwargs))})
    [((x,), kwargs)] = calls
    assert kwargs == {"causal": False}
    assert x.numel() <= 16


def test_updates_without_an_atomic_are_a_race_although_the_interpreter_gets_them_right():
    place = "Y + tl.load(INDEX + row) * N + c"
    update = f"tl.store({place}, tl.load({place}, mask=c < N) + x, mask=c < N)"
    ops = source("duplicate_index", "ops")
    with judge_of_case("duplicate_index") as judge:
        verdict = judge.check(edited(ops, f"tl.atomic_add({place}, x, mask=c < N)", update))
    assert verdict.failure.code == "race"


ONE_BLOCK = """
import torch
import triton
import triton.language as tl


@triton.jit
def total(X, Y, N, BLOCK: tl.constexpr):
    c = tl.arange(0, BLOCK)
    row = tl.program_id(0)
    tl.store(Y + row, tl.sum(tl.load(X + row * N + c, mask=c < N, other=0.0).to(tl.float32), 0))


def row_sums(x):
    y = x.new_empty(len(x))
    total[(len(x),)](x, y, x.shape[1], BLOCK=256)
    return y


if __name__ == "__main__":
    row_sums(torch.randn(6, 100, device="cuda"))
"""


def test_a_call_that_the_original_gets_wrong_does_not_count(tmp_path):
    better = edited(ONE_BLOCK, "(x, y, x.shape[1], BLOCK=256)", "(x.contiguous(), y, n, BLOCK=b)")
    sizes = "    n = x.shape[1]\n    b = triton.next_power_of_2(n + 1)\n    y = "
    with judge_of_module(tmp_path, ONE_BLOCK, "row_sums") as judge:
        assert judge.check(edited(better, "    y = ", sizes)).correct


PYTORCH = """
import torch


def gate(x, y):
    return x * torch.sigmoid(y)


if __name__ == "__main__":
    gate(torch.randn(6, 40, device="cuda"), torch.randn(6, 40, device="cuda"))
"""
FLAT = """
import torch
import triton
import triton.language as tl


@triton.jit
def _gate(X, Y, Z, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(X + at, mask=at < n), tl.load(Y + at, mask=at < n)
    tl.store(Z + at, x.to(tl.float32) * tl.sigmoid(y.to(tl.float32)), mask=at < n)


def gate(x, y):
    x, y = x.contiguous(), y.contiguous()
    z = torch.empty_like(x)
    _gate[(triton.cdiv(x.numel(), 512),)](x, y, z, x.numel(), BLOCK=512)
    return z
"""


def test_what_only_pytorch_takes_goes_to_the_original_and_strides_are_required(tmp_path):
    with judge_of_module(tmp_path, PYTORCH, "gate") as judge:
        domain = judge.check(FLAT).domain
        dense_only = judge.check(edited(FLAT, "x.contiguous(), y.contiguous()", "x, y"))
    assert dense_only.correct is False
    assert {pair.trait for pair in domain.alike} == {"shape", "dtype"}
    dtypes = [found.allowed for found in domain.conditions if found.feature == "dtype"]
    assert dtypes
    assert all("float32" in allowed and "float64" not in allowed for allowed in dtypes)


def test_a_rewrite_with_a_byte_order_mark_is_varied_like_any_other():
    with judge_of_case("flag_causal") as judge:
        assert judge.check("\ufeff" + source("flag_causal", "wrong")).failure.code == "mismatch"


_GATE = """
import torch

def gate(x, g, w):
    return x * g * w

if __name__ == "__main__":
    gate(*torch.randn(2, 5, 24, device="cuda"), torch.randn(24, device="cuda"))
"""
_GATE_IN_THE_DTYPE_OF_X = """
import torch, triton, triton.language as tl

@triton.jit
def product(X, G, W, Y, n, width):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x, g = tl.load(X + at, at < n).to(tl.float32), tl.load(G + at, at < n).to(tl.float32)
    tl.store(Y + at, x * g * tl.load(W + at % width).to(tl.float32), at < n)

def gate(x, g, w):
    x, g, y = x.contiguous(), g.contiguous(), x.new_empty(x.shape)
    product[(triton.cdiv(x.numel(), 1024),)](x, g, w.contiguous(), y, x.numel(), len(w))
    return y
"""


def test_half_precision_activations_beside_an_fp32_weight_go_to_the_original(tmp_path):
    with judge_of_module(tmp_path, _GATE, "gate") as judge:
        domain = judge.check(_GATE_IN_THE_DTYPE_OF_X).domain
    assert {(0, 1), (0, 2)} <= {(p.one, p.other) for p in domain.alike if p.trait == "dtype"}


_TWO_FLAGS = """
import torch

def shift(x, double=False, offset: float = None):
    return (x + (offset or 0.0)) * (1 + double)

if __name__ == "__main__":
    shift(torch.randn(24, device="cuda"))
"""
_IN_THE_WRONG_ORDER = """
import torch, triton, triton.language as tl

@triton.jit
def affine(X, Y, n, factor, offset):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + at, tl.load(X + at, at < n).to(tl.float32) * factor + offset, at < n)

def shift(x, double=False, offset: float = None):
    x, y = x.contiguous(), x.new_empty(x.shape)
    affine[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1.0 + double, offset or 0.0)
    return y
"""


def test_two_settings_are_changed_together_although_neither_reaches_a_new_line(tmp_path):
    with judge_of_module(tmp_path, _TWO_FLAGS, "shift") as judge:
        message = judge.check(_IN_THE_WRONG_ORDER).failure.message
    assert "double=True" in message
    assert "offset=0.7" in message


RUNNING = """
import torch


def high_water(x):
    return torch.cummax(x, 1).values


if __name__ == "__main__":
    high_water(torch.randn(5, 28, device="cuda"))
"""
SCANNED = """
import torch
import triton
import triton.language as tl


@triton.jit
def larger(a, b):
    return tl.where(b >= a, b, a)


@triton.jit
def scan(X, Y, N, BLOCK: tl.constexpr):
    c = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + c
    x = tl.load(X + at, mask=c < N, other=float("-inf"))
    tl.store(Y + at, tl.associative_scan(x, 0, larger), mask=c < N)


def high_water(x):
    y, n = x.new_empty(x.shape), x.shape[1]
    scan[(len(x),)](x.contiguous(), y, n, BLOCK=triton.next_power_of_2(n))
    return y
"""


def test_a_scan_may_not_keep_only_the_nan_that_it_starts_from(tmp_path):
    with judge_of_module(tmp_path, RUNNING, "high_water") as judge:
        assert "the original's result has NaN" in judge.check(SCANNED).failure.message
