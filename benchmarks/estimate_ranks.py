"""How well the no-GPU estimate ranks the variants that a benchmark timed on a GPU.

    python -m benchmarks.estimate_ranks BENCHMARK_FOLDER/*/

Run it with no GPU, and with the Triton that the benchmark had. The estimate is for the card
that was timed, from its datasheet.
"""

import statistics
import sys
from pathlib import Path

from benchmarks.measured import judge_for, read_run, runs_among
from flopsmith.judge.speed import estimated_us
from flopsmith.profiler.cards import card_for_device, datasheet_ceilings
from flopsmith.protocol.machine import Device


def rank_correlation(pairs: list[tuple[float, float]]) -> float:
    """Spearman's. An estimate that cannot tell the variants apart scores 0."""

    def ranks(values: tuple[float, ...]) -> list[float]:
        return [sum((other < own) + (other == own) / 2 for other in values) for own in values]

    try:
        return statistics.correlation(*map(ranks, zip(*pairs, strict=True)))
    except statistics.StatisticsError:
        return 0


def measured_and_estimated(path: Path) -> list[tuple[float, float]]:
    """The fastest first."""
    run = read_run(path)
    with judge_for(run.task, run.device.target) as judge:
        sizes = (judge.card.units, judge.card.shared_bytes, judge.card.cache_bytes)
        card = card_for_device(Device(run.device.name, run.device.target, *sizes, memory_bytes=0))
        setup = judge.setup.model_copy(update={"card": card, "ceilings": datasheet_ceilings(card)})
        start = judge.dry_run(run.task.start)
        dry_runs = judge.dry_run_variants([variant.source for variant in run.variants])
    return [
        (variant.time_us, estimate)
        for variant, dry_run in zip(run.variants, dry_runs, strict=True)
        if (estimate := sum(estimated_us(setup, dry_run, start) or []))
    ]


def main() -> None:
    runs = runs_among(sys.argv[1:], __doc__)
    print("task, variants, correlation, and how much slower than the fastest its favourite is")
    for path in runs:
        if pairs := measured_and_estimated(path):
            loss = min(pairs, key=lambda pair: (pair[1], -pair[0]))[0] / pairs[0][0] - 1
            figures = f"{len(pairs):5} {rank_correlation(pairs):5.2f} {loss:6.1%}"
            print(f"{path.name:18} {figures}", flush=True)


if __name__ == "__main__":
    main()
