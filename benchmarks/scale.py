"""What width gains, and what a long run costs. Run `python -m benchmarks.scale` in a checkout.

Each figure comes from a whole `flopsmith run` with the real judge, against a scripted model.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tests.support.model_server import ModelServer, Reply, prompt_of

_TASK = Path(__file__).parents[1] / "tests" / "cases" / "relu"
_REPLY_SECONDS = 10.0
_SAMPLE_SECONDS = 0.25
_WORK_BEGINS, _ATTEMPT_ENDS = "baseline", "attempt"


@dataclass(frozen=True)
class _Figures:
    seconds_of_rounds: float
    seconds_in_all: float
    orchestrator_mb: float
    all_processes_mb: float
    longest_prompt: int


def _measure(rounds: int, width: int, reply_seconds: float) -> _Figures:
    start, numbers = (_TASK / "kernel.py").read_text(), itertools.count(1)

    def new_kernel(_: object) -> Reply:
        # No two are alike, so no verdict and no compilation can be reused.
        number = next(numbers)
        source = start.replace("relu_kernel", f"relu_kernel_{number}")
        return Reply(f"Idea number {number}\n```python\n{source}```", delay=reply_seconds)

    with ModelServer(new_kernel) as server, tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "flopsmith", "run", "--no-tune", f"--out={out}"]
        command += [f"--task={_TASK}", f"--rounds={rounds}", f"--width={width}"]
        command += [f"--patience={rounds}", "--target=gfx942", "--evaluator=builtin"]
        command += ["--model=scripted", f"--base-url={server.url}"]
        began = time.monotonic()
        own_mb, all_mb = _peak_memory(command)
        seconds = time.monotonic() - began
        log = [json.loads(line) for line in Path(out, "log.jsonl").read_text().splitlines()]
    routes = [entry["attempt"]["route"] for entry in log if entry["event"] == _ATTEMPT_ENDS]
    if len(routes) != rounds * width or "failed" in routes:
        raise SystemExit(f"Expected {rounds * width} correct attempts, and got {routes}.")
    last = {entry["event"]: datetime.fromisoformat(entry["timestamp"]) for entry in log}
    of_rounds = (last[_ATTEMPT_ENDS] - last[_WORK_BEGINS]).total_seconds()
    longest = max(len(prompt_of(request)) for request in server.requests)
    return _Figures(of_rounds, seconds, own_mb, all_mb, longest)


def _peak_memory(command: list[str]) -> tuple[float, float]:
    """Of the command's own process, and of it with all that it has started."""
    own = total = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            own = max(own, _megabytes(process.pid, "status", "VmHWM"))
            shares = (_megabytes(pid, "smaps_rollup", "Pss") for pid in _family(process.pid))
            total = max(total, sum(shares))
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise SystemExit(f"The run ended with exit code {process.returncode}.")
    return own, total


def _family(pid: int) -> list[int]:
    family = [pid]
    with suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                family += _family(int(child))
    return family


def _megabytes(pid: int, file: str, field: str) -> float:
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M):
            return int(found[1]) / 1024
    return 0


def _compare(title: str, first: _Figures, second: _Figures, *fields: str) -> None:
    print(f"{title} ({os.cpu_count()} cores, load {os.getloadavg()[0]:.1f})")
    for field in fields:
        one, other = getattr(first, field), getattr(second, field)
        print(f"  {field.replace('_', ' '):20}{one:10.1f}{other:10.1f}{other / one:8.2f}x")


if __name__ == "__main__":
    narrow, wide = _measure(4, 1, _REPLY_SECONDS), _measure(1, 4, _REPLY_SECONDS)
    _compare("4 rounds of 1, and 1 round of 4", narrow, wide, "seconds_of_rounds", "seconds_in_all")
    short, long = _measure(20, 1, 0), _measure(200, 1, 0)
    sizes = ("orchestrator_mb", "all_processes_mb", "longest_prompt")
    _compare("20 rounds, and 200", short, long, *sizes)
