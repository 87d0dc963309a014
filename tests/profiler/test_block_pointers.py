import pytest
import triton

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.sandbox.choose import choose_sandbox
from tests.support.dry_runs import KERNELS, dry_run_of, tensor
from tests.support.machine import CASES, sandbox_kind

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
pytestmark = pytest.mark.skipif(VERSION >= (3, 9), reason="Triton 3.9 has no block pointers")


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_their_traffic_is_counted_within_their_bounds(target):
    size = 2**20 + 48
    found = dry_run_of("block_pointers.run", tensor(size), target=target)
    assert (found.gap, found.bytes_moved) == (None, 2 * 2 * size)


@pytest.mark.slow
def test_a_kernel_with_them_is_judged():
    source = (KERNELS / "block_pointers.py").read_text()
    with SandboxedJudge.alone(read_task(CASES / "relu"), choose_sandbox(sandbox_kind())) as judge:
        verdict = judge.check(source)
        wrong = judge.check(source.replace("x < 0", "x < 1"))
    assert (verdict.correct, verdict.failure, wrong.failure.kind) == (True, None, "mismatch")
    assert verdict.speed.time_us > 0
