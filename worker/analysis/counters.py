"""Runs a command under NVIDIA's ncu or AMD's rocprofv3, and reads its report.

Without one there is less detail, never an error.
"""

import csv
import re
import tempfile
from pathlib import Path

from flopsmith.protocol.launches import CounterReport, Counters
from flopsmith.worker.vendor_tool import find_tool, run_tool, tail

_NOT_PERMITTED = "ERR_NVGPUCTRPERM"
_OUTPUT = "output.txt"
_REASON_LENGTH = 300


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


class _NoCounters(Exception):
    """Completes a sentence that begins with the profiler's name."""


def collect(
    command: list[str], folder: Path, vendor: str, kernel_names: list[str], timeout: float
) -> CounterReport:
    """The counters of each launch of the named kernels.

    With no names, all kernels are kept. Reports are written under `folder` and then removed.
    """
    tool, arguments, read = (
        ("rocprofv3", _rocprof_arguments, _read_rocprof)
        if vendor == "amd"
        else ("ncu", _ncu_arguments, _read_ncu)
    )
    try:
        program = find_tool(tool)
        if program is None:
            raise _NoCounters("is not installed")
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
            reports = Path(name)
            _run([program, *arguments(reports, kernel_names), *command], reports, timeout)
            records = read(reports)
        kernels = [launch for launch in records if launch.name in kernel_names or not kernel_names]
        if not kernels:
            raise _NoCounters("saw none of the kernels")
    except _NoCounters as error:
        reason = str(error)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        reason = f"gave no readable report ({error!r})"
    else:
        return CounterReport(kernels)
    return CounterReport([], f"No counters: {tool} {reason}.")


def _run(command: list[str], reports: Path, timeout: float) -> None:
    status = run_tool(command, reports / _OUTPUT, timeout)
    if status is None:
        raise _NoCounters(f"did not finish in {timeout:g} s")
    said = "\n".join(tail(path) for path in sorted(reports.iterdir()) if path.is_file())
    if _NOT_PERMITTED in said:
        raise _NoCounters(
            f"is not permitted to read the GPU's counters ({_NOT_PERMITTED}). An administrator "
            "can allow it with the driver option NVreg_RestrictProfilingToAdminUsers=0"
        )
    if status:
        lines = said.strip().splitlines() or ["no message"]
        cause = next((line for line in lines if line.startswith("==ERROR==")), lines[-1])
        raise _NoCounters(f"ended with status {status} ({cause[:_REASON_LENGTH]})")


def _ncu_arguments(folder: Path, kernel_names: list[str]) -> list[str]:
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


def _read_ncu(folder: Path) -> list[Counters]:
    """One record a launch, in order."""
    lines = (folder / _REPORT).read_text(errors="replace").splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    # The row under the header holds units, and has no ID.
    return [_ncu_counters(row) for row in rows if row["ID"]]


def _ncu_counters(row: dict[str, str]) -> Counters:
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
        stalls={reason: stalls[reason] for reason in worst if stalls[reason] >= _LEAST_STALL},
    )


def _number(text: str | None) -> float | None:
    """None for a metric that the card lacks, which reads `n/a`."""
    digits = (text or "").replace(",", "")
    return float(digits) if re.fullmatch(r"\d+(\.\d+)?", digits) else None


def _rocprof_arguments(folder: Path, kernel_names: list[str]) -> list[str]:
    # It traces every kernel, so the names are left to the caller's filter.
    return ["--kernel-trace", "--output-format", "csv", "-d", str(folder), "--"]


def _read_rocprof(folder: Path) -> list[Counters]:
    """One record a launch, in order. Each process writes a file, and rows are not sorted."""
    rows: list[dict[str, str]] = []
    for path in folder.rglob("*kernel_trace.csv"):
        with path.open(newline="", errors="replace") as file:
            # The case of the column names differs between versions.
            rows += [{key.lower(): row[key] for key in row if key} for row in csv.DictReader(file)]
    return [
        _rocprof_counters(row) for row in sorted(rows, key=lambda row: int(row["start_timestamp"]))
    ]


def _rocprof_counters(row: dict[str, str]) -> Counters:
    # The older layout has no register counts.
    registers = [int(row[key]) for key in ("vgpr_count", "accum_vgpr_count") if key in row]
    return Counters(
        name=row["kernel_name"].partition("(")[0].removesuffix(".kd"),
        time_us=(int(row["end_timestamp"]) - int(row["start_timestamp"])) / 1000,
        registers=sum(registers) if registers else None,
    )
