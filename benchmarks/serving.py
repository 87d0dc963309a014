"""One run for 1..4096 rows, against tuning for each of 20 sizes that it was not tuned at.

    python benchmarks/serving.py [TASK ...] [--sizes 20]

It needs a GPU, and for the seconds of a run an idle machine.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

import flopsmith
from flopsmith.formats.registry import read_task
from flopsmith.formats.task import Shape
from flopsmith.judge.client import SandboxedJudge
from flopsmith.protocol.machine import LeaseRequest
from flopsmith.protocol.measurements import Measurement, Sample
from flopsmith.protocol.objective import DeviceTime, Objective, device_times, speedup
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.gpu_lock import GpuLock
from flopsmith.tuner.tune import Search
from flopsmith.worker.timer import Timer

AXES = {"gemm_fp16": "m", "gemm_w4a16": "m", "rmsnorm_residual": "rows"}
_LARGEST = 4096
_TURNS, _CALLS_A_TURN = 12, 3
_HOST_TURNS, _HOST_CALLS = 31, 50

Call = Callable[[], Any]


def untuned_sizes(count: int) -> list[int]:
    """Evenly on a log scale, and odd, as no tuned size above 1 is."""
    sizes = [1]
    for at in range(count):
        sizes.append(max(round(3 * (_LARGEST / 3) ** ((at + 0.5) / count)) | 1, sizes[-1] + 2))
    return sizes[1:]


def seconds_to_tune(task: str, size: object, folder: Path) -> float:
    """Of a whole run with no model."""
    began, shape = time.monotonic(), f"{AXES[task]}={size}"
    flopsmith.optimize(task, model="builtin", shape=shape, torch_compile="off", out=folder)
    return time.monotonic() - began


def tune_the_range(task: str, top: Path) -> None:
    one = seconds_to_tune(task, _LARGEST, top / "one")
    ranged = seconds_to_tune(task, f"1..{_LARGEST}", top / "range")
    say(task, f"the range took {ranged:.1f} s, {ranged / one:.2f} times one shape's {one:.1f} s")


def tune_each_alone(task: str, sizes: list[int], top: Path) -> None:
    """A thorough search at each size, as a run for that size alone makes it."""
    shapes: list[Shape] = [{AXES[task]: size} for size in sizes]
    sources = read_task(task, None, shapes, objective="device")
    with SandboxedJudge.alone(sources, choose_sandbox("auto")) as judge:
        for at, size in enumerate(sizes):
            search = Search(judge, sources.start, "thorough", 1, (), at)
            search.run(lambda _: None)
            (top / f"alone_{size}.py").write_text(search.fastest() or sources.start)


def load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def the_gpu_alone() -> Iterator[None]:
    lock = GpuLock(threading.Event())
    lock.grant(LeaseRequest(str(torch.cuda.get_device_properties(0).uuid), "alone"))
    try:
        yield
    finally:
        lock.release()


def host_us(call: Call) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(_HOST_CALLS):
        call()
    return (time.perf_counter() - began) * 1e6 / _HOST_CALLS


def in_turns(calls: Sequence[Call]) -> list[DeviceTime]:
    timer = Timer(torch.cuda.get_device_properties(0).L2_cache_size)
    for call in calls:
        call()
    samples: list[Sample] = []
    with the_gpu_alone():
        while not samples:  # A trace may lose records.
            timer.start(traced=True)
            for call in [*calls] * (_TURNS * _CALLS_A_TURN):
                timer.time(call)
            samples = [timed.sample for timed in timer.stop().calls]
    own = [samples[at :: len(calls)] for at in range(len(calls))]
    turns = [[one[turn::_TURNS] for turn in range(_TURNS)] for one in own]
    return list(device_times({str(n): Measurement(t) for n, t in enumerate(turns)}).values())


def compare_the_export(task: str, sizes: list[int], top: Path) -> None:
    export = flopsmith.export(top / "range")
    folder = Path(export["folder"])
    module, inputs = load(folder / export["module"]), load(folder / f"{task}_task" / "task.py")
    start, plain = load(top / "range/start.py"), load(top / "range/best.py")
    module.compile_ahead()
    with torch.device("cuda"):
        calls = [inputs.make_inputs(**inputs.BENCH[0] | {AXES[task]: size}) for size in sizes]
    for function in (module.run, torch.compile(module.run, dynamic=True, fullgraph=True)):
        for arguments in calls:
            function(*arguments)
    say(task, f"eager and compiled, the module's calls: {module.call_counts()}")

    versions = [partial(version.run, *calls[0]) for version in (module, plain)]
    versions[1]()
    with the_gpu_alone():
        turns = [list(map(host_us, versions)) for _ in range(_HOST_TURNS)]
    exported, direct = map(statistics.median, zip(*turns, strict=True))
    say(task, f"host time: {exported:.1f} us exported, {direct:.1f} us as a plain Triton call")

    gains, shares = [], []
    for size, arguments in zip(sizes, calls, strict=True):
        kernels = module, start, load(top / f"alone_{size}.py")
        ours, starts, alone = in_turns([partial(one.run, *arguments) for one in kernels])
        gains.append(gain := speedup(ours, starts))
        shares.append(share := speedup(ours, alone).median)
        say(task, f"{size}: {gain.median:.2f}x the start, {share:.2f}x its own tuning")
    losses = sum(Objective("measured").standing(gain) == "slower" for gain in gains)
    say(task, f"slower than the start at {losses} of {len(sizes)} sizes")
    say(task, f"{statistics.geometric_mean(shares):.3f}x over tuning each size alone")


def say(task: str, text: str) -> None:
    print(f"{task}: {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(AXES), help=", ".join(AXES))
    parser.add_argument("--sizes", type=int, default=20)
    options = parser.parse_args()
    sizes = untuned_sizes(options.sizes)
    flopsmith.check(options.tasks[0])  # The first start after installing is slower.
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as top:
            tune_the_range(task, Path(top))
            tune_each_alone(task, sizes, Path(top))
            compare_the_export(task, sizes, Path(top))


if __name__ == "__main__":
    main()
