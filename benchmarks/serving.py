"""One run for 1..4096 rows, against tuning for each of 20 sizes that it was not tuned at.

    python benchmarks/serving.py [TASK ...] [--sizes 20] [--target sm_90] [--quick]

With no GPU, name a target: the speeds are then estimates. With one, the exported module is also
called at each size, and its host time is compared with that of the winner's own `run`.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flopsmith
from flopsmith.formats.registry import read_task
from flopsmith.formats.task import Shape
from flopsmith.judge.client import SandboxedJudge
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.tuner.tune import Search

AXES = {"gemm_fp16": "m", "gemm_w4a16": "m", "rmsnorm_residual": "rows"}
_LARGEST = 4096
_TURNS = 3
_HOST_TURNS, _HOST_CALLS = 15, 50


def untuned_sizes(count: int) -> list[int]:
    """Evenly on a log scale, and odd, as no tuned size above 1 is."""
    sizes = [1]
    for at in range(count):
        sizes.append(max(round(3 * (_LARGEST / 3) ** ((at + 0.5) / count)) | 1, sizes[-1] + 2))
    return sizes[1:]


def tuned(task: str, size: object, folder: Path, target: str | None) -> tuple[str, float]:
    """The winner of a run with no model, and the run's seconds."""
    began = time.monotonic()
    shape = f"{AXES[task]}={size}"
    flopsmith.optimize(
        task, model="builtin", shape=shape, target=target, torch_compile="off", out=folder
    )
    return (folder / "best.py").read_text(), time.monotonic() - began


def load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def host_us(call: Callable[[], Any]) -> float:
    import torch

    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(_HOST_CALLS):
        call()
    return (time.perf_counter() - began) * 1e6 / _HOST_CALLS


def call_the_export(task: str, run: Path, sizes: list[int]) -> None:
    import torch

    export = flopsmith.export(run)
    folder = Path(export["folder"])
    module, plain = load(folder / export["module"]), load(run / "best.py")
    inputs = load(folder / f"{task}_task" / "task.py")
    module.compile_ahead()
    with torch.device("cuda"):
        calls = [inputs.make_inputs(**inputs.BENCH[0] | {AXES[task]: size}) for size in sizes]
    for function in (module.run, torch.compile(module.run, dynamic=True, fullgraph=True)):
        for arguments in calls:
            function(*arguments)
    say(task, f"eager and compiled, the module's calls: {module.call_counts()}")
    versions = [partial(version.run, *calls[0]) for version in (module, plain)]
    turns = [list(map(host_us, versions)) for _ in range(_HOST_TURNS)]
    exported, direct = map(statistics.median, zip(*turns, strict=True))
    say(task, f"host time: {exported:.1f} us exported, {direct:.1f} us as a plain Triton call")


def share_of_own_tuning(judge: SandboxedJudge, winner: str, at: int) -> float:
    """The winner's speed at one size, over that of a thorough search at that size alone."""
    search = Search(judge, judge.task.start, "thorough", 1, (), at)
    search.run(lambda _: None)
    pair = [winner, search.fastest() or judge.task.start]
    turns = [[quick.time_us for quick in judge.time_quickly(pair, at)] for _ in range(_TURNS)]
    return statistics.median(alone / ranged for ranged, alone in turns if alone and ranged)


def compare(task: str, winner: str, sizes: list[int], target: str | None) -> None:
    shapes: list[Shape] = [{AXES[task]: size} for size in sizes]
    sources = read_task(task, None, shapes, objective="device")
    with SandboxedJudge.alone(sources, choose_sandbox("auto"), target) as judge:
        verdict = judge.check(winner)
        assert verdict.speed, verdict.failure
        speeds, shares = verdict.speed.workloads, []
        losses = sum((speed.high or speed.speedup) < 1 for speed in speeds)
        say(
            task, f"slower than the start at {losses} of {len(sizes)} sizes ({verdict.speed.basis})"
        )
        for at, (size, speed) in enumerate(zip(sizes, speeds, strict=True)):
            shares.append(share_of_own_tuning(judge, winner, at))
            say(task, f"{size}: {speed.speedup:.2f}x the start, {shares[-1]:.2f}x its own tuning")
    say(task, f"{statistics.geometric_mean(shares):.3f}x over tuning each size alone")


def measure(task: str, sizes: list[int], target: str | None, top: Path, quick: bool) -> None:
    _, one_seconds = tuned(task, _LARGEST, top / "one", target)
    winner, range_seconds = tuned(task, f"1..{_LARGEST}", top / "range", target)
    say(task, f"the range took {range_seconds:.0f} s, and one shape {one_seconds:.0f} s")
    if target is None:
        call_the_export(task, top / "range", sizes)
    if not quick:
        compare(task, winner, sizes, target)


def say(task: str, text: str) -> None:
    print(f"{task}: {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(AXES), help=", ".join(AXES))
    parser.add_argument("--sizes", type=int, default=20)
    parser.add_argument("--target")
    parser.add_argument("--quick", action="store_true", help="Do not tune each size alone.")
    options = parser.parse_args()
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as top:
            measure(task, untuned_sizes(options.sizes), options.target, Path(top), options.quick)


if __name__ == "__main__":
    main()
