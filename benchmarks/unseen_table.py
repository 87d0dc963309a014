"""Measures the kernels that unseen.py has gathered, and prints their table.

A task's kernels are ranked by a quick timing, and the fastest that passes a full verdict counts.
Each row is added to ROWS as soon as it is known. A task that has a row for the same kernels and
flags is not measured again.
"""

import argparse
import hashlib
import math
import re
import statistics
import threading
import time
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from benchmarks.side_by_side import side_by_side
from benchmarks.unseen import TRITON, Draw, Entry, filling, floor_at
from flopsmith.graph.judges import Judges
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.protocol.errors import EnvironmentFault, UsageError, is_out_of_memory
from flopsmith.protocol.objective import geomean
from flopsmith.protocol.referee import DEFAULT_TIMEOUT
from flopsmith.report.result import RunDevice
from flopsmith.store.settings import Settings
from flopsmith.tuner.by_workload import tune_workloads
from flopsmith.tuner.tune import with_first_config

_WORTH_A_NOTE = ("too_small_to_time", "smaller_bench", "fewer_flops", "compiled_peer")


class Row(BaseModel):
    name: str
    key: str
    """Stands for the kernels and flags that it was measured with."""
    speedup: float | None = None
    """Over the start, or for KernelBench the better of eager and compiled. None for a failure."""
    round: int | None = None
    time_us: float | None = None
    rival_us: float | None = None
    floor_us: float | None = None
    device: RunDevice | None = None
    verdict: Verdict | None = None
    notes: list[str] = []
    seconds: float = 0


def ranked(judge: SandboxedJudge, kernels: dict[int, str], tune: bool) -> list[tuple[int, str]]:
    """The fastest first. With no tuning, a kernel runs with the first config that it proposes."""
    pinned = {number: with_first_config(judge, source) for number, source in kernels.items()}
    order = sorted(pinned, reverse=True)
    if len(order) > 1:
        quick = judge.time_quickly([pinned[number] for number in order], filling(judge)[-1])
        times = {number: one.time_us or math.inf for number, one in zip(order, quick, strict=True)}
        order.sort(key=times.__getitem__)
    if tune and (tuned := tune_workloads(judge, kernels[order[0]], "brief").source):
        return [(order[0], tuned), *((number, pinned[number]) for number in order)]
    return [(number, pinned[number]) for number in order]


def measure(row: Row, judge: SandboxedJudge, entry: Entry, flags: argparse.Namespace) -> None:
    row.device, is_triton = RunDevice.of(judge), row.name.startswith(TRITON)
    row.floor_us = floor_at(judge, filling(judge))
    for number, source in ranked(judge, entry.kernels, flags.tune):
        if judge.has_gpu and not is_triton:
            verdict = judge.check_against_peers(source, math.inf, lambda _: None, flags.full)
        else:
            verdict = judge.check(source)
        if verdict.speed and verdict.correct and not verdict.speed.is_barred:
            if "no_compiled_peer" in verdict.codes:  # A time over eager alone would flatter it.
                raise EnvironmentFault(verdict.warnings[-1])
            row.round, row.verdict = number, verdict
            row.notes += [code for code in verdict.codes if code in _WORTH_A_NOTE]
            if is_triton:
                return over_the_start(row, verdict.speed, judge)
            return over_the_peers(row, verdict.speed)
        why = verdict.failure.message if verdict.failure else " ".join(verdict.warnings[:1])
        if is_out_of_memory(why):
            raise EnvironmentFault(why)
        row.notes.append(f"round {number}: {why or 'it has no time'}")
    return None


def over_the_start(row: Row, speed: Speed, judge: SandboxedJudge) -> None:
    shapes = [speed.workloads[at] for at in filling(judge)]
    row.speedup = geomean([at.speedup for at in shapes], [at.weight for at in shapes])
    row.time_us, row.rival_us = sum(at.time_us for at in shapes), sum(at.start_us for at in shapes)
    row.notes += [f"{at.score:.2f}x at {at.label}" for at in speed.losses]


def over_the_peers(row: Row, speed: Speed) -> None:
    peers = [(speed.over_torch or speed, speed.torch_us or speed.start_us, "eager")]
    if speed.over_compiled and speed.compiled_us:
        peers.append((speed.over_compiled, speed.compiled_us, f"compiled ({speed.compiled_with})"))
    ratio, row.rival_us, peer = min(peers, key=lambda found: found[0].speedup)
    row.speedup, row.time_us = ratio.speedup, speed.time_us
    row.notes.insert(0, f"over {peer}")


def row_of(name: str, entry: Entry, judges: Judges, flags: argparse.Namespace) -> Row:
    """Raises `EnvironmentFault` for what is no fault of the task or its kernels."""
    began, row = time.monotonic(), Row(name=name, key=key_of(entry, flags))
    pool = judges.pool(Settings(python=flags.python))
    try:
        with SandboxedJudge.of(entry.task, pool, flags.target, flags.timeout) as judge:
            measure(row, judge, entry, flags)
    except UsageError as error:
        row.notes.append(str(error))
    row.seconds = time.monotonic() - began
    return row


def key_of(entry: Entry, flags: argparse.Namespace) -> str:
    terms = entry.kernels, flags.tune, flags.full, flags.target
    return hashlib.sha256(repr(terms).encode()).hexdigest()[:12]


def stored_rows(entries: dict[str, Entry], flags: argparse.Namespace) -> dict[str, Row]:
    rows = map(Row.model_validate_json, flags.rows.read_text().splitlines())
    keys = {name: key_of(entry, flags) for name, entry in entries.items()}
    return {row.name: row for row in rows if keys.get(row.name) == row.key}


def measure_all(entries: dict[str, Entry], judges: Judges, flags: argparse.Namespace) -> None:
    writing = threading.Lock()

    def work(name: str) -> None:
        row = row_of(name, entries[name], judges, flags)
        with writing, flags.rows.open("a") as file:
            print(row.model_dump_json(exclude_none=True), file=file)
            print(line(row), flush=True)

    side_by_side(work, {name: one.gigabytes for name, one in entries.items()}, flags.jobs)


def line(row: Row) -> str:
    times = [
        "-" if us is None else f"{us:,.1f}" for us in (row.time_us, row.rival_us, row.floor_us)
    ]
    speedup = "failed" if row.speedup is None else f"{row.speedup:.2f}x"
    notes = "; ".join(f"{' '.join(note.split()):.200}" for note in row.notes).replace("|", "/")
    cells = [row.name, speedup, *times, str(row.round or "-"), f"{row.seconds:.0f}", notes]
    return f"| {' | '.join(cells)} |"


def table(draw: Draw, known: dict[str, Row], left: list[str]) -> str:
    rows = []
    for one in draw.files:
        why = "not measured yet" if one.name in left else one.error or "no reply gave a kernel"
        rows.append(known.get(one.name) or Row(name=one.name, key="", notes=[why]))
    # A run hands back its start if that is faster. Eager is no such refuge from `torch.compile`.
    triton = [max(row.speedup or 1, 1) for row in rows if row.name.startswith(TRITON)]
    models = [row.speedup or 1 for row in rows if not row.name.startswith(TRITON)]
    lines = [
        "| file | speedup | ours | rival | floor | round | seconds | notes |",
        "|---" * 8 + "|",
    ]
    lines += [*map(line, rows), "", "Times are device times in µs. A failure counts as 1.0x."]
    lines.append(f"Triton files over their start: median {statistics.median(triton):.2f}x.")
    lines.append(
        f"KernelBench over the better of eager and torch.compile: geomean "
        f"{statistics.geometric_mean(models):.2f}x, median {statistics.median(models):.2f}x."
    )
    lines += [f"{len(left)} files are not measured yet, and count as 1.0x."] * bool(left)
    devices = {f"{on}, torch {on.torch}, Triton {on.triton}" for r in rows if (on := r.device)}
    return "\n".join([*lines, f"Seed {draw.seed}. {'; '.join(sorted(devices))}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It has draw.json and kernels/.")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--table-only", action="store_true", help="Of the rows so far.")
    parser.add_argument("--only", default="", help="Measure the names that match this pattern.")
    parser.add_argument("--tune", action="store_true", help="A brief search on each winner.")
    parser.add_argument("--full", action="store_true", help="Compile with max-autotune too.")
    parser.add_argument("--timeout", type=float, default=DEFAULT_TIMEOUT)
    parser.add_argument("--target")
    parser.add_argument("--python", type=Path)
    flags = parser.parse_args()
    draw = Draw.model_validate_json((flags.folder / "draw.json").read_bytes())
    files = {
        one.name: flags.folder / f"kernels/{one.name}.json" for one in draw.files if not one.error
    }
    entries = {name: Entry.model_validate_json(file.read_bytes()) for name, file in files.items()}
    entries = {name: entry for name, entry in entries.items() if entry.kernels}
    flags.rows.touch()
    if not flags.table_only:
        left = entries.keys() - stored_rows(entries, flags)
        with closing(Judges()) as judges:
            measure_all({n: entries[n] for n in left if re.search(flags.only, n)}, judges, flags)
    known = stored_rows(entries, flags)
    print(table(draw, known, [name for name in entries if name not in known]))


if __name__ == "__main__":
    main()
