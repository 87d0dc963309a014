"""AMD's rocprofv3: the command line, and its kernel trace."""

import csv
from pathlib import Path

from flopsmith.protocol.launches import Counters

NAME = "rocprofv3"
USUAL_FOLDER = "/opt/rocm/bin"


def arguments(folder: Path, kernel_names: list[str]) -> list[str]:
    """It traces every kernel, so the names are left to the caller's filter."""
    return ["--kernel-trace", "--output-format", "csv", "-d", str(folder), "--"]


def read(folder: Path) -> list[Counters]:
    """One record a launch, in order. Each process writes a file, and rows are not sorted."""
    rows: list[dict[str, str]] = []
    for path in folder.rglob("*kernel_trace.csv"):
        with path.open(newline="", errors="replace") as file:
            # The case of the column names differs between versions.
            rows += [{key.lower(): row[key] for key in row if key} for row in csv.DictReader(file)]
    return [_record(row) for row in sorted(rows, key=lambda row: int(row["start_timestamp"]))]


def _record(row: dict[str, str]) -> Counters:
    # The older layout has no register counts.
    registers = [int(row[key]) for key in ("vgpr_count", "accum_vgpr_count") if key in row]
    return Counters(
        name=row["kernel_name"].partition("(")[0].removesuffix(".kd"),
        time_us=(int(row["end_timestamp"]) - int(row["start_timestamp"])) / 1000,
        registers=sum(registers) if registers else None,
    )
