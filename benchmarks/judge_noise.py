"""How often the judge promotes a kernel that is no faster, and finds one that is 3% faster.

Needs a GPU: python benchmarks/judge_noise.py [TRIALS [SERIES...]], where a series is 0, 1 or 2
"""

import statistics
import sys
import time

from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.sources import TaskSources, read_task
from flopsmith.sandbox.choose import choose_sandbox


def with_extra_work(softmax: TaskSources) -> TaskSources:
    """A start that does 3% of its rows twice, so that the plain kernel is 3% faster."""
    start = softmax.start
    for old, new in (
        ("tl.program_id(0)", "(tl.program_id(0) % ROWS)"),
        ("BLOCK: tl.constexpr", "ROWS: tl.constexpr, BLOCK: tl.constexpr"),
        ("[(rows,)](x, y, cols,", "[(rows + rows * 3 // 100,)](x, y, cols, rows,"),
    ):
        assert old in start, old
        start = start.replace(old, new)
    return softmax.model_copy(update={"start": start})


def measure(label: str, task: TaskSources, candidate: str, trials: int) -> None:
    promoted, speedups, seconds = 0, [], []
    with SandboxedJudge(task, choose_sandbox("local")) as judge:
        if not judge.setup.has_gpu:
            sys.exit("This benchmark needs a GPU.")
        for trial in range(trials):
            began = time.monotonic()
            # Another text each time, or the judge would answer from memory.
            verdict = judge.check(f"{candidate}# {trial}\n")
            seconds.append(time.monotonic() - began)
            assert verdict.speed, verdict.failure
            promoted += verdict.beats_best
            speedups.append(verdict.speed.speedup)
    print(
        f"{label} on {judge.card.name}: promoted in {promoted} of {trials}; speedup median "
        f"{statistics.median(speedups):.4f}, from {min(speedups):.4f} to {max(speedups):.4f}; a "
        f"verdict takes {statistics.median(seconds):.1f} s (median), {max(seconds):.1f} s at most",
        flush=True,
    )


def main() -> None:
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    softmax, gemm = read_task("softmax"), read_task("gemm_fp16")
    series = [
        ("softmax against itself", softmax, softmax.start),
        ("softmax, 3% less work", with_extra_work(softmax), softmax.start),
        ("gemm_fp16 against itself", gemm, gemm.start),
    ]
    for number in map(int, sys.argv[2:] or range(len(series))):
        measure(*series[number], trials)


if __name__ == "__main__":
    main()
