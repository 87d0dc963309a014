"""Runs a vendor's tool, such as a profiler, around a command that may hang or flood its output."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

USUAL_FOLDERS = ("/usr/local/cuda/bin", "/opt/rocm/bin")
_BYTES_READ = 2**16


def find_tool(name: str, *folders: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *folders, *USUAL_FOLDERS]))


def run_tool(command: list[str], output: Path, timeout: float, **variables: str) -> int | None:
    """Its exit status, or None if it ran out of time and was killed with all that it started."""
    with output.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            # NVIDIA's tools group digits as the locale says.
            env={**os.environ, "LC_ALL": "C.UTF-8", **variables},
            process_group=0,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return None


def tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _BYTES_READ, 0))
        return file.read().decode(errors="replace")
