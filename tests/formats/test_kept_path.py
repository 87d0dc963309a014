"""A rewrite may serve the timed calls alone, and keep the original's code for the others."""

import pytest

from tests.formats.judges import judge_of
from tests.formats.samples import write

pytestmark = pytest.mark.slow

ORIGINAL = "import torch\n\n\ndef f(x):\n    return torch.relu(x) * 2\n"
EXAMPLE = "import torch\nfrom ops import f\n\nf(torch.randn(12, 64))\n"
REWRITE = """import torch
import triton
import triton.language as tl


@triton.jit
def rows(X, Y):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + at, tl.maximum(tl.load(X + at), 0.0, tl.PropagateNan.ALL) * 2)


def f(x):
    if x.shape[1:] == (64,) and len(x) > 9 and x.dtype == torch.float32 and x.is_contiguous():
        y = torch.empty_like(x)
        rows[(len(x),)](x, y)
        return y
    return torch.relu(x) * 2
"""


def judge_in(folder, original=ORIGINAL, **shape):
    write(folder, {"ops.py": original, "try_it.py": EXAMPLE})
    return judge_of(f"{folder / 'ops.py'}:f", folder / "try_it.py", **shape)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with judge_in(tmp_path_factory.mktemp("kept")) as judge:
        yield judge


def test_pytorch_may_serve_the_calls_that_are_not_timed(judge):
    verdict = judge.check(REWRITE)
    assert (verdict.failure, verdict.correct) == (None, True)


@pytest.mark.parametrize(
    ("right", "wrong", "code"),
    [
        ("len(x) > 9", "len(x) == 12", "no_launch"),
        ("len(x) > 9", "False", "no_launch"),
        ("        return y\n", "", "pytorch_result"),
        ("ALL) * 2", "ALL) * 3", "mismatch"),
        ("relu(x) * 2", "relu(x) * 3", "mismatch"),
    ],
    ids=["timed call in PyTorch", "never", "decoy", "wrong fast path", "wrong kept path"],
)
def test_the_timed_calls_still_follow_the_rules(judge, right, wrong, code):
    assert judge.check(REWRITE.replace(right, wrong)).failure.code == code


def test_a_kernel_that_no_check_has_run_does_not_pass(tmp_path):
    with judge_in(tmp_path, x_0=40_000) as judge:
        verdict = judge.check(
            REWRITE.replace("len(x) > 9", "len(x) >= 40_000").replace("L) * 2", "L)")
        )
    assert verdict.correct is (False if judge.has_gpu else None)


def test_a_triton_original_may_be_kept_but_not_replaced_by_pytorch(tmp_path):
    kernel = """
@triton.jit
def general(X, Y, n):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(X + at, mask=at < n)
    tl.store(Y + at, tl.maximum(x, 0.0, tl.PropagateNan.ALL) * 2, mask=at < n)
"""
    kept = """    x = x.contiguous()
    y = torch.empty_like(x)
    general[(triton.cdiv(x.numel(), 128),)](x, y, x.numel())
    return y
"""
    imports = REWRITE[: REWRITE.index("@triton")]
    in_pytorch = REWRITE + kernel
    with judge_in(tmp_path, f"{imports}{kernel}def f(x):\n{kept}") as judge:
        assert judge.check(in_pytorch.replace("    return torch.relu(x) * 2\n", kept)).correct
        assert judge.check(in_pytorch).failure.code == "pytorch_operator"
