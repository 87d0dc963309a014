"""Runs a command under the vendor's profiler. Without one there is less detail, never an error."""

import csv
import tempfile
from pathlib import Path

from flopsmith.protocol.launches import CounterReport
from flopsmith.worker.analysis import ncu, rocprof
from flopsmith.worker.vendor_tool import find_tool, run_tool, tail

_NOT_PERMITTED = "ERR_NVGPUCTRPERM"
_OUTPUT = "output.txt"
_REASON_LENGTH = 300


class _NoCounters(Exception):
    """Completes a sentence that begins with the profiler's name."""


def collect(
    command: list[str], folder: Path, vendor: str, kernel_names: list[str], timeout: float
) -> CounterReport:
    """The counters of each launch of the named kernels.

    With no names, all kernels are kept. Reports are written under `folder` and then removed.
    """
    tool = rocprof if vendor == "amd" else ncu
    try:
        program = find_tool(tool.NAME, tool.USUAL_FOLDER)
        if program is None:
            raise _NoCounters("is not installed")
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
            reports = Path(name)
            _run([program, *tool.arguments(reports, kernel_names), *command], reports, timeout)
            records = tool.read(reports)
        kernels = [one for one in records if not kernel_names or one.name in kernel_names]
        if not kernels:
            raise _NoCounters("saw none of the kernels")
    except _NoCounters as error:
        reason = str(error)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        reason = f"gave no readable report ({error!r})"
    else:
        return CounterReport(kernels)
    return CounterReport([], f"No counters: {tool.NAME} {reason}.")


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
