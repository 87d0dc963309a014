"""How well the no-GPU estimate ranks the variants that a benchmark timed on a GPU.

    python -m benchmarks.estimate_ranks BENCHMARK_FOLDER/*/

Run it with no GPU, and with the Triton that the benchmark had.
"""

import statistics
import sys
from pathlib import Path

from benchmarks.measured import judge_for, read_run
from flopsmith.graph.store.folder import MANIFEST


def rank_correlation(pairs: list[tuple[float, float]]) -> float:
    """Spearman's. An estimate that cannot tell the variants apart scores 0."""

    def ranks(values: tuple[float, ...]) -> list[float]:
        return [sum((other < own) + (other == own) / 2 for other in values) for own in values]

    try:
        return statistics.correlation(*map(ranks, zip(*pairs, strict=True)))
    except statistics.StatisticsError:
        return 0


def main() -> None:
    print("task, variants, correlation; the same for the starting kernel's variants alone")
    for path in (each for each in map(Path, sys.argv[1:]) if (each / MANIFEST).exists()):
        run = read_run(path)
        with judge_for(run.task, run.target) as judge:
            estimates = judge.screen([each.source for each in run.variants])
        pairs = [
            (variant.is_of_start, (variant.time_us, estimate.time_us))
            for variant, estimate in zip(run.variants, estimates, strict=True)
            if estimate.time_us
        ]
        groups = [pair for _, pair in pairs], [pair for is_of_start, pair in pairs if is_of_start]
        figures = (f"{len(group):5} {rank_correlation(group):5.2f}" for group in groups)
        print(f"{run.task.name:18}", *figures, flush=True)


if __name__ == "__main__":
    main()
