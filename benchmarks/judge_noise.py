"""How often the judge promotes a kernel over itself, and how often it finds a small true gain.

Needs a GPU: python benchmarks/judge_noise.py [--trials N] [--jobs N] [SERIES ...]
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from flopsmith.formats.registry import read_task
from flopsmith.formats.task import TaskSources
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.judge.verdict import Speed
from flopsmith.sandbox.choose import choose_sandbox

_NOISE = Path(__file__).with_name("noise")
_TRIALS_A_JUDGE = 5
"""Each trial has a new process for the candidate, and each judge a new one for the start."""
_TRIALS_OF_A_GAIN = 20


@dataclass(frozen=True)
class Series:
    task: str
    example: Path | None = None
    shape: dict[str, int | float | str] = field(default_factory=dict)
    waste: float = 0
    """Given to the start alone, so that the candidate is truly faster."""

    def read(self) -> TaskSources:
        return read_task(self.task, self.example, [self.shape] if self.shape else [])


def _own_code(folder: str, function: str, **shape: int) -> Series:
    place = _NOISE / folder
    return Series(f"{place / 'ops.py'}:{function}", place / "try_it.py", dict(shape))


_AFFINE = str(_NOISE / "affine")
SERIES = {
    "affine_3us": Series(_AFFINE),
    "tiny_launches": _own_code("tiny_launches", "smooth", a_0=24),
    "affine_10us": Series(_AFFINE, shape={"n": 3_000_000}),
    "torch_prelude": _own_code("torch_prelude", "weighted_sum", x_0=3),
    "norms": Series(str(_NOISE / "norms")),
    "softmax": Series("softmax"),
    "gemm_2ms": Series("gemm_fp16", shape={"m": 8192, "n": 4096, "k": 4096}),
    "small_gain": Series(_AFFINE, shape={"n": 3_000_000}, waste=0.15),
    "large_gain": Series(_AFFINE, shape={"n": 60_000_000}, waste=0.092),
}


def speeds_of(series: Series, trials: int, pool: Pool) -> list[Speed]:
    task = series.read()
    start = task.start.replace("WASTE = 0.0", f"WASTE = {series.waste:.3f}")
    with SandboxedJudge.of(task.model_copy(update={"start": start}), pool) as judge:
        if not judge.setup.has_gpu:
            sys.exit("This benchmark needs a GPU.")
        # Another text each time, or the judge would answer from memory.
        verdicts = [judge.check(f"{task.start}# {trial}\n") for trial in range(trials)]
    if failures := [verdict.failure.message for verdict in verdicts if verdict.failure]:
        sys.exit(f"{series.task} was refused: {failures[0]}")
    return [verdict.speed for verdict in verdicts if verdict.speed]


def summary(name: str, speeds: list[Speed]) -> str:
    speedups = [speed.speedup for speed in speeds]
    hold_one = sum((speed.low or 0) <= 1 <= (speed.high or 0) for speed in speeds)
    promoted = sum(speed.standing == "faster" for speed in speeds)
    walls = [speed.wall.speedup for speed in speeds if speed.wall]
    return (
        f"{name:14} {statistics.median(speed.time_us for speed in speeds):7.1f} us, "
        f"{len(speeds[0].kernels):2} launches: {len(speeds)} trials, "
        f"{promoted} promoted, {hold_one} intervals hold 1; "
        f"speedup {statistics.median(speedups):.3f} ({min(speedups):.3f} to {max(speedups):.3f}), "
        f"in wall time {min(walls):.2f} to {max(walls):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="*", default=list(SERIES), help=", ".join(SERIES))
    parser.add_argument("--trials", type=int, default=15, help="of each kernel against itself")
    parser.add_argument("--jobs", type=int, default=8, help="judges at a time")
    options = parser.parse_args()
    with Pool(choose_sandbox("auto")) as pool, ThreadPoolExecutor(options.jobs) as threads:
        batches = {}
        for name in options.series:
            trials = _TRIALS_OF_A_GAIN if SERIES[name].waste else options.trials
            sizes = (min(_TRIALS_A_JUDGE, left) for left in range(trials, 0, -_TRIALS_A_JUDGE))
            batches[name] = [threads.submit(speeds_of, SERIES[name], size, pool) for size in sizes]
        for name, jobs in batches.items():
            print(summary(name, [speed for job in jobs for speed in job.result()]), flush=True)


if __name__ == "__main__":
    main()
