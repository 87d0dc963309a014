"""Runs a command under the vendor's profiler. Without one there is less detail, never an error."""

import csv
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from flopsmith.worker.counters import ncu, rocprof

_NOT_PERMITTED = "ERR_NVGPUCTRPERM"
_OUTPUT = "output.txt"
_OUTPUT_BYTES_READ = 2**16
_REASON_LENGTH = 300


class _NoCounters(Exception):
    """Completes a sentence that begins with the profiler's name."""


def collect(
    command: list[str], folder: Path, vendor: str, kernel_names: list[str], timeout: float
) -> dict[str, Any]:
    """`{"tool", "kernels", "note"}`: a record for each launch of the named kernels, or a note.

    With no names, all kernels are kept. Reports are written under `folder` and then removed.
    """
    tool = rocprof if vendor == "amd" else ncu
    try:
        search_path = os.pathsep.join([*os.get_exec_path(), tool.USUAL_FOLDER])
        program = shutil.which(tool.NAME, path=search_path)
        if program is None:
            raise _NoCounters("is not installed")
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
            reports = Path(name)
            _run([program, *tool.arguments(reports, kernel_names), *command], reports, timeout)
            records = tool.read(reports)
        kernels = [each for each in records if not kernel_names or each["name"] in kernel_names]
        if not kernels:
            raise _NoCounters("saw none of the kernels")
    except _NoCounters as error:
        reason = str(error)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        reason = f"gave no readable report ({error!r})"
    else:
        return {"tool": tool.NAME, "kernels": kernels, "note": None}
    return {"tool": tool.NAME, "kernels": [], "note": f"No counters: {tool.NAME} {reason}."}


def _run(command: list[str], reports: Path, timeout: float) -> None:
    with (reports / _OUTPUT).open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            # ncu groups digits as the locale says.
            env={**os.environ, "LC_ALL": "C.UTF-8"},
            process_group=0,
        )
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise _NoCounters(f"did not finish in {timeout:g} s") from None
    said = "\n".join(_tail(path) for path in sorted(reports.iterdir()) if path.is_file())
    if _NOT_PERMITTED in said:
        raise _NoCounters(
            f"is not permitted to read the GPU's counters ({_NOT_PERMITTED}). An administrator "
            "can allow it with the driver option NVreg_RestrictProfilingToAdminUsers=0"
        )
    if status:
        lines = said.strip().splitlines() or ["no message"]
        cause = next((line for line in lines if line.startswith("==ERROR==")), lines[-1])
        raise _NoCounters(f"ended with status {status} ({cause[:_REASON_LENGTH]})")


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _OUTPUT_BYTES_READ, 0))
        return file.read().decode(errors="replace")
