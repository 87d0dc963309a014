"""Holds `flopsmith profile` against PyTorch's profiler, run by itself on each built-in kernel.

Needs a GPU: python benchmarks/profile_agreement.py [TASK ...]
"""

import json
import runpy
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.profiler.profile import Profile
from flopsmith.sandbox.choose import choose_sandbox

TASKS = Path(__file__).parent.parent / "tasks"
CALLS = 15


def ours(name: str) -> Profile:
    with SandboxedJudge.alone(read_task(name), choose_sandbox("local")) as judge:
        profile = judge.profile(judge.setup.start_source)
    assert isinstance(profile, Profile), (name, profile)
    return profile


def pytorchs(name: str) -> list[dict[str, Any]]:
    """The trace's kernel events for several calls, each on a flushed cache."""
    task, kernel = (runpy.run_path(str(TASKS / name / file)) for file in ("task.py", "kernel.py"))
    with torch.device("cuda"):
        inputs, flush = task["make_inputs"](**task["BENCH"][0]), torch.empty(2**26)
    kernel["run"](*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            flush.zero_()
            kernel["run"](*inputs)
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    return [
        event for event in events if event.get("cat") == "kernel" and "Fill" not in event["name"]
    ]


def main() -> None:
    names = sys.argv[1:] or built_in_tasks("forward")
    with ThreadPoolExecutor(6) as pool:
        profiles = list(pool.map(ours, names))
    print("kernel, then ours / PyTorch's: launches, registers, microseconds; first advice")
    for name, profile in zip(names, profiles, strict=True):
        events = pytorchs(name)
        for kernel in profile.kernels:
            own = [event for event in events if event["name"] == kernel.name]
            time_us = statistics.median(event["dur"] for event in own)
            print(
                f"{kernel.name:22} {profile.launches} / {len(events) / CALLS:g}, "
                f"{kernel.registers} / {own[0]['args']['registers per thread']}, "
                f"{kernel.time_us:.1f} / {time_us:.1f} ({kernel.time_us / time_us - 1:+.1%}); "
                f"{profile.floor_share:.0%} of the floor, "
                f"{profile.findings[0].bottleneck if profile.findings else 'no advice'}"
            )


if __name__ == "__main__":
    main()
