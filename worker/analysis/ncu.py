"""NVIDIA's Nsight Compute: the command line, and its raw CSV page."""

import csv
import re
from pathlib import Path

from flopsmith.protocol.launches import Counters

NAME = "ncu"
USUAL_FOLDER = "/usr/local/cuda/bin"

_REPORT = "ncu.csv"
_DURATION = "gpu__time_duration.sum"
_REGISTERS = "launch__registers_per_thread"
_OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
_DRAM = ("dram__bytes_read.sum", "dram__bytes_write.sum")
_STALLS = {
    f"smsp__warp_issue_stalled_{reason}_per_warp_active.pct": meaning
    for reason, meaning in {
        "long_scoreboard": "global memory",
        "short_scoreboard": "shared memory or slow functions",
        "barrier": "barriers",
        "math_pipe_throttle": "a full arithmetic pipe",
        "mio_throttle": "a full shared-memory queue",
        "lg_throttle": "a full load and store queue",
        "wait": "dependent instructions",
    }.items()
}
_STALLS_KEPT = 3
_LEAST_STALL = 0.05
# Every launch is replayed a few times, so a loop of thousands would take minutes.
_MAX_LAUNCHES = 64


def arguments(folder: Path, kernel_names: list[str]) -> list[str]:
    metrics = [_DURATION, _REGISTERS, _OCCUPANCY, *_DRAM, *_STALLS]
    options = {
        "--clock-control": "none",
        "--target-processes": "all",
        "--launch-count": str(_MAX_LAUNCHES),
        "--metrics": ",".join(metrics),
        "--page": "raw",
        "--print-units": "base",
        "--log-file": str(folder / _REPORT),
    }
    if kernel_names:
        options["--kernel-name"] = f"regex:^({'|'.join(map(re.escape, kernel_names))})$"
    return ["--csv", *(word for option in options.items() for word in option)]


def read(folder: Path) -> list[Counters]:
    """One record a launch, in order."""
    lines = (folder / _REPORT).read_text(errors="replace").splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    # The row under the header holds units, and has no ID.
    return [_record(row) for row in rows if row["ID"]]


def _record(row: dict[str, str]) -> Counters:
    duration, registers, occupancy, read, written = (
        _number(row.get(metric)) for metric in (_DURATION, _REGISTERS, _OCCUPANCY, *_DRAM)
    )
    stalls = {meaning: (_number(row.get(metric)) or 0) / 100 for metric, meaning in _STALLS.items()}
    worst = sorted(stalls, key=lambda meaning: -stalls[meaning])[:_STALLS_KEPT]
    return Counters(
        name=row["Kernel Name"].partition("(")[0],
        time_us=None if duration is None else duration / 1000,
        registers=None if registers is None else round(registers),
        achieved_occupancy=None if occupancy is None else occupancy / 100,
        dram_bytes=None if read is None or written is None else round(read + written),
        stalls={each: stalls[each] for each in worst if stalls[each] >= _LEAST_STALL},
    )


def _number(text: str | None) -> float | None:
    """A metric that the card lacks reads `n/a`."""
    digits = (text or "").replace(",", "")
    return float(digits) if re.fullmatch(r"\d+(\.\d+)?", digits) else None
