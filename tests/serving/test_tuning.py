"""The tuner and the judge on a task with several shapes."""

import math

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.referee import BenchWorkload, Work
from flopsmith.tuner.by_workload import tune_workloads
from flopsmith.worker.referee.traits import traits_of
from tests.formats.samples import write
from tests.judge.test_benchmark import pool  # noqa: F401
from tests.support.machine import CASES, sandbox_kind
from tests.support.scripted_judge import make_setup
from tests.support.surface_judge import SurfaceJudge, settings
from tests.support.toy_runs import toy  # noqa: F401
from tests.support.tuner_kernels import COPY, file_of

SIZES = [2**10, 2**14, 2**18, 2**22]
LIKED = dict(zip(SIZES, (64, 64, 512, 2048), strict=True))
SOURCE = file_of(COPY, "copy[(triton.cdiv(n, 256),)](0, n, B=256)")


class SurfaceAtSizes:
    """Each size likes another block, and `wrong` is a block that fails the check."""

    def __init__(self, gpu, wrong=None):
        workloads = [
            BenchWorkload({"n": n}, Work(input_bytes=n), traits=list(traits_of((n,))))
            for n in SIZES
        ]
        self.setup = make_setup("sm_90", workloads=workloads, has_gpu=gpu, start_source=SOURCE)
        self._at = [SurfaceJudge(self._cost_at(n), n, gpu=gpu) for n in SIZES]
        self.parallelism, self._wrong = self._at[0].parallelism, wrong

    def _cost_at(self, n):
        return lambda launches: 10 + 3 * abs(math.log2(settings(launches[0])["B"] / LIKED[n]))

    def blocks(self, source):
        return [settings(judge.launches(source)[0])["B"] for judge in self._at]

    def dry_run(self, source):
        return self._at[-1].dry_run(source)

    def dry_run_variants(self, sources, at):
        return self._at[at].dry_run_variants(sources)

    def time_quickly(self, sources, at):
        return self._at[at].time_quickly(sources)

    def check(self, source):
        if self._wrong in self.blocks(source):
            return Verdict.refusal(Failure.of("mismatch", "wrong output"))
        return Verdict(correct=True)


@pytest.mark.parametrize("gpu", [False, True])
def test_each_shape_gets_its_own_config_in_the_fewest_branches(gpu):
    judge = SurfaceAtSizes(gpu)
    tuning = tune_workloads(judge, SOURCE, "thorough")
    assert judge.blocks(tuning.source) == list(LIKED.values())
    assert (tuning.source.count("copy["), tuning.source.count("def copy")) == (3, 1)
    assert tuning.summary.startswith("n <= 65536: B 256 -> 64")
    assert {trial.workload for trial in tuning.trials[:4]} == {f"n={n}" for n in SIZES}
    assert tune_workloads(judge, tuning.source, "thorough", known=tuning.trials).source is None


@pytest.mark.parametrize("gpu", [False, True])
def test_a_config_that_fails_the_check_is_in_no_branch(gpu):
    judge = SurfaceAtSizes(gpu, wrong=2048)
    tuning = tune_workloads(judge, SOURCE, "thorough")
    assert tuning.source is None or 2048 not in judge.blocks(tuning.source)
    assert tuning.source or tuning.failed_a_check


@pytest.mark.slow
@pytest.mark.parametrize("wrong_at", [None, 64, 65])
def test_a_kernel_is_checked_on_both_sides_of_its_boundary(judges_pool, wrong_at):
    task = read_task(CASES / "softmax", None, [{"rows": 1}, {"rows": 4096}])
    wrapper = f"""
_run = run

def run(x):
    if x.shape[0] <= 64:
        return _run(x)[: None if len(x) != {wrong_at} else -1]
    return _run(x)[: None if len(x) != {wrong_at} else -1]
"""
    with SandboxedJudge.of(task, judges_pool) as judge:
        failure = judge.check(task.start + wrapper).failure
    assert f"rows={wrong_at}" in failure.message if wrong_at else failure is None


_TASK = """
import torch

BENCH = [{"n": 256}, {"n": 16384}]
CHECK = [{"n": 100}, {"n": 300}]

def reference(x):
    return x * 2

def make_inputs(n):
    return (torch.randn(n),)
"""
_KERNEL = """
import torch
import triton
import triton.language as tl

@triton.jit
def double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < n) * 2, mask=i < n)

def run(x):
    y, n = torch.empty_like(x), x.numel()
    for _ in range({launches}):
        double[(triton.cdiv(n, 4096),)](x, y, n, BLOCK=4096)
    return y
"""


@pytest.mark.slow
def test_on_a_gpu_each_shape_is_measured_and_timed_by_itself(pool, tmp_path):  # noqa: F811
    start, lopsided = (_KERNEL.format(launches=n) for n in (2, "1 + 3 * (n == 256)"))
    write(tmp_path, {"task.py": _TASK, "kernel.py": start})
    with SandboxedJudge.of(read_task(tmp_path), pool) as judge:
        verdict = judge.check(lopsided, thorough=False)
        small, large = (judge.time_quickly([start, lopsided], at) for at in (0, 1))
    assert [at.standing for at in verdict.speed.workloads] == ["slower", "faster"]
    assert (verdict.speed.basis, verdict.beats_best) == ("measured", False)
    assert small[0].time_us < small[1].time_us
    assert large[0].time_us > large[1].time_us


@pytest.mark.slow
@pytest.mark.parametrize(
    "card", [["--target", "sm_90"], pytest.param([], marks=pytest.mark.gpu)], ids=["sm_90", "own"]
)
def test_a_run_given_a_kernel_for_prefill_keeps_the_start_for_decode(toy, real_judges, card):  # noqa: F811
    from tests.serving.test_workloads import DECODE_AND_PREFILL as folder

    shapes = [f"--shape=a_0={m},a_1=4096,b_1=4096" for m in (1, 4096)]
    task = ["--task", f"{folder}/ops.py:project", "--example", folder / "try_it.py", *shapes]
    flags = ["--model", "builtin", "--no-tune", *card, "--sandbox", sandbox_kind()]
    # With four warps its tiles spill, and on an H100 it is then slower at both shapes.
    source = (folder / "prefill_only.py").read_text().replace("BK=64)", "BK=64, num_warps=8)")
    (kernel := toy.out.parent / "prefill_only.py").write_text(source)
    given = ["--kernel", kernel, "--out", toy.out, "--json"]
    result = toy.flopsmith("run", *task, *flags, *given, judges=real_judges).result
    decode, prefill = result["best"]["verdict"]["speed"]["workloads"]
    assert decode["speedup"] == (1 if card else pytest.approx(1, abs=0.05))
    assert prefill["speedup"] > 1.2
    assert "x at a_0=1," in result["attempts"][0]["summary"]


@pytest.mark.slow
def test_on_a_gpu_each_shape_is_searched(pool, tmp_path):  # noqa: F811
    start = _KERNEL.format(launches=1).replace("4096", "256")
    write(tmp_path, {"task.py": _TASK, "kernel.py": start})
    with SandboxedJudge.of(read_task(tmp_path), pool) as judge:
        tuning = tune_workloads(judge, start, "brief", scale=0.5)
        verdict = judge.check(tuning.source, thorough=False)
    assert {trial.workload for trial in tuning.trials if trial.time_us} == {"n=256", "n=16384"}
    assert verdict.beats_best
    assert [at.standing for at in verdict.speed.workloads] == ["level", "faster"]
