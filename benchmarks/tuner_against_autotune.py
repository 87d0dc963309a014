"""The tuner against an exhaustive `triton.autotune`, on the starting kernel of gemm_fp16.

Needs a GPU: python benchmarks/tuner_against_autotune.py

The tuner's whole space would take `triton.autotune` an estimated hour. It gets the part where the
fast configs lie, which flatters its time.
"""

import itertools
import os
import tempfile
import time

import torch
import triton

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.report.text import ratio_text
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.tasks.gemm_fp16 import kernel, task
from flopsmith.tuner.tune import tune

_STARTING_SIZES = "BLOCK_M=32, BLOCK_N=32, BLOCK_K=32"
_MOST_OUTPUTS_A_WARP = 192 * 32
"""The tuner's own limit. Larger tiles spill, and take longest to compile."""


def configs() -> list[triton.Config]:
    sides, steps = (64, 128, 256), (32, 64, 128)
    return [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, warps, stages)
        for m, n, k, warps, stages in itertools.product(sides, sides, steps, (4, 8), (2, 3, 4, 5))
        if m * n <= warps * _MOST_OUTPUTS_A_WARP
    ]


def autotune() -> tuple[triton.Config, float]:
    """The best config, and the seconds that it took."""
    tuned = triton.autotune(configs(), key=[])(kernel.gemm_fp16_kernel)
    m, n, k = task.BENCH[0].values()
    a, b = (torch.randn(size, dtype=torch.float16, device="cuda") for size in ((m, k), (k, n)))
    arguments = a, b, torch.empty(m, n, dtype=a.dtype, device="cuda"), m, n, k

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(n, meta["BLOCK_N"])

    began = time.monotonic()
    tuned.warmup(*arguments, grid=grid)
    tuned[grid](*arguments)
    torch.cuda.synchronize()
    return tuned.best_config, time.monotonic() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        best, its_seconds = autotune()
    print(f"triton.autotune, {len(configs())} configs, {its_seconds:.0f} s: {best}", flush=True)
    gemm = read_task("gemm_fp16")
    launch = {**best.kwargs, "num_warps": best.num_warps, "num_stages": best.num_stages}
    assert _STARTING_SIZES in gemm.start
    its_best = gemm.start.replace(_STARTING_SIZES, f"**{launch}")
    with SandboxedJudge.alone(gemm, choose_sandbox("local")) as judge:
        _ = judge.setup
        began = time.monotonic()
        tuning = tune(judge, gemm.start, "thorough")
        seconds = time.monotonic() - began
        speed = judge.check(tuning.source or gemm.start, its_best).speed
    assert speed
    print(f"the tuner, {len(tuning.trials)} configs, {seconds:.0f} s: {tuning.summary}")
    print(
        f"On {judge.card.name} the tuner's kernel runs at {ratio_text(speed.over_best)} the speed "
        f"of the other, and was found in {seconds / its_seconds:.2f} of the time."
    )


if __name__ == "__main__":
    main()
