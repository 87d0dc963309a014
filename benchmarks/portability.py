"""For each run of a benchmark, the fastest kernel that it timed which also fits another card.

    python -m benchmarks.portability gfx942 BENCHMARK_FOLDER/*/

Run it with no GPU. A kernel fits if it passes the whole check there: compiled for that card at the
BENCH shapes, and right in the interpreter.
"""

import sys
from pathlib import Path
from textwrap import shorten

from benchmarks.measured import Variant, judge_for, read_run, runs_among
from flopsmith.judge.client import SandboxedJudge
from flopsmith.store.run_folder import BEST, read_manifest


def portable(path: Path, target: str) -> str:
    with judge_for(read_manifest(path).task, target) as judge:
        verdict = judge.check((path / BEST).read_bytes().decode())
        if verdict.correct:
            return "the winner fits"
        why = verdict.failure.message if verdict.failure else verdict.unchecked[-1]
        run = read_run(path)
        row = f"{_fastest_that_fits(judge, run.variants)}. The winner: {shorten(why, 200)}"
    if run.unreadable:
        reason = shorten(run.unreadable[0], 200)
        row += f". Searches that cannot be read: {len(run.unreadable)} ({reason})"
    return row


def _fastest_that_fits(judge: SandboxedJudge, variants: list[Variant]) -> str:
    for variant in variants:
        if judge.time_quickly([variant.source])[0].time_us and judge.check(variant.source).correct:
            share = variants[0].time_us / variant.time_us
            return f"{variant.config} fits, at {share:.2f} of the fastest variant's speed"
    return "nothing fits"


def main() -> None:
    for path in runs_among(sys.argv[2:], __doc__):
        print(f"{path.name}: {portable(path, sys.argv[1])}", flush=True)


if __name__ == "__main__":
    main()
